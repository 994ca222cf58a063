{{- if eq .Values.mode "deployment" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "walden.name" . }}
  labels: {{- include "walden.labels" . | nindent 4 }}
spec:
  # A slot has one reader, so the old pod must go before the new one can be ready.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "walden.labels" . | nindent 6 }}
  template: {{- include "walden.pod" . | nindent 4 }}
{{- else if eq .Values.mode "cronjob" }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "walden.name" . }}
  labels: {{- include "walden.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.schedule }}
  # A slot has one reader.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      # 2 is wrong settings and 3 needs a person. A retry helps neither.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: { operator: In, values: [2, 3] }
      template: {{- include "walden.pod" . | nindent 8 }}
{{- else }}
{{- fail "mode is deployment or cronjob" }}
{{- end }}
