apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "walden.name" . }}
  labels: {{- include "walden.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
