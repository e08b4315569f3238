{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "numoe.name" . | quote }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels:
      {{- include "numoe.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: numoe}  # The alert rules look for this job.
        # The instance stays the same when the pod moves, so that alerts can compare it with its past.
        - {targetLabel: instance, replacement: {{ printf "%s/%s" .Release.Namespace (include "numoe.name" .) | quote }}}
{{- end }}
