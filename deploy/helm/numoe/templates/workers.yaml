{{- if .Values.workers.count }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "numoe.name" . }}-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "numoe.labels" . | nindent 4 }}
    app.kubernetes.io/component: worker
  ports:
    - {name: worker, port: {{ .Values.ports.worker }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "numoe.name" . }}-worker
spec:
  replicas: {{ .Values.workers.count }}
  serviceName: {{ include "numoe.name" . }}-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "numoe.labels" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        {{- include "numoe.labels" . | nindent 8 }}
        app.kubernetes.io/component: worker
    spec:
      {{- include "numoe.pod" . | nindent 6 }}
      containers:
        - name: worker
          image: {{ .Values.image | quote }}
          command: [numoe, worker, "--listen={{ .Values.listenHost }}:{{ .Values.ports.worker }}", --cache=/cache]
          env:
            - name: NUMOE_WORKER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secret }}, key: worker-token}
          ports:
            - {name: worker, containerPort: {{ .Values.ports.worker }}}
          readinessProbe: {tcpSocket: {port: worker}, periodSeconds: 5}
          {{- include "numoe.container" (dict "resources" .Values.workers.resources "capabilities" .Values.capabilities) | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
{{- end }}
