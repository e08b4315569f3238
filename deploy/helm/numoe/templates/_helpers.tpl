{{- define "numoe.name" -}}
{{ .Release.Name | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "numoe.labels" -}}
app.kubernetes.io/name: numoe
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "numoe.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "numoe.labels" . | nindent 8 }}
{{- end }}

{{- define "numoe.container" -}}
securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: {{ toJson .capabilities }} }}
resources:
  requests: {{ toJson .resources }}
  limits: {{ toJson .resources }}
{{- end }}

{{- define "numoe.deployment" -}}
version: 1
model: {{ toJson .Values.model }}
placement: {{ toJson .Values.placement }}
{{- if .Values.workers.count }}
workers:
  - {name: first}
  {{- range until (int .Values.workers.count) }}
  - name: worker{{ . }}
    address: {{ include "numoe.name" $ }}-worker-{{ . }}.{{ include "numoe.name" $ }}-worker:{{ $.Values.ports.worker }}
  {{- end }}
{{- end }}
{{- end }}
