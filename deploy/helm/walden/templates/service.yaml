{{- if eq .Values.mode "deployment" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "walden.name" . }}
  labels: {{- include "walden.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  # The metrics matter most while walden is not ready.
  publishNotReadyAddresses: true
  selector: {{- include "walden.labels" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9187, targetPort: metrics }
{{- end }}
