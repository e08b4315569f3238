apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "numoe.name" . | quote }}
data:
  deployment.yaml: |
    {{- include "numoe.deployment" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "numoe.name" . | quote }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # A worker serves one orchestrator.
  selector:
    matchLabels:
      {{- include "numoe.labels" . | nindent 6 }}
      app.kubernetes.io/component: orchestrator
  template:
    metadata:
      annotations:
        checksum/deployment: {{ include "numoe.deployment" . | sha256sum | quote }}
      labels:
        {{- include "numoe.labels" . | nindent 8 }}
        app.kubernetes.io/component: orchestrator
    spec:
      {{- include "numoe.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      containers:
        - name: numoe
          image: {{ .Values.image | quote }}
          command:
            - numoe
            - serve
            - --file=/etc/numoe/deployment.yaml
            - --grpc={{ .Values.listenHost }}:{{ .Values.ports.grpc }}
            - --http={{ .Values.listenHost }}:{{ .Values.ports.http }}
            - --metrics-listen={{ .Values.listenHost }}:{{ .Values.ports.metrics }}
            - --drain-timeout={{ int .Values.drainSeconds }}
            - --connect-timeout={{ int .Values.startupSeconds }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            {{- range $name, $key := dict "NUMOE_TOKEN" "token" "NUMOE_WORKER_TOKEN" "worker-token" "NUMOE_ADMIN_TOKEN" "admin-token" "HF_TOKEN" "hf-token" }}
            - name: {{ $name }}
              valueFrom:
                secretKeyRef: {name: {{ quote $.Values.secret }}, key: {{ $key }}, optional: {{ eq $key "hf-token" }}}
            {{- end }}
          ports:
            {{- range list "grpc" "http" "metrics" }}
            - {name: {{ . }}, containerPort: {{ index $.Values.ports . }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 | max 1 }}
          readinessProbe: {httpGet: {path: /health, port: metrics}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /live, port: metrics}, periodSeconds: 10, timeoutSeconds: 5}
          {{- include "numoe.container" (dict "resources" .Values.resources "capabilities" .Values.capabilities) | nindent 10 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/numoe, readOnly: true}
            - {name: models, mountPath: /models}
      volumes:
        - name: settings
          configMap: {name: {{ include "numoe.name" . | quote }}}
        - name: models
          {{- if .Values.modelsClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.modelsClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "numoe.name" . | quote }}
  labels:
    {{- include "numoe.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "numoe.labels" . | nindent 4 }}
    app.kubernetes.io/component: orchestrator
  ports:
    {{- range list "grpc" "http" "metrics" }}
    - {name: {{ . }}, port: {{ index $.Values.ports . }}, targetPort: {{ . }}}
    {{- end }}
