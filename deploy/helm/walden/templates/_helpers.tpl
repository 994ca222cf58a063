{{/* 52 characters is the most that a CronJob's name may have. */}}
{{- define "walden.name" -}}
{{ contains "walden" .Release.Name | ternary .Release.Name (print .Release.Name "-walden") | trunc 52 | trimSuffix "-" | quote }}
{{- end }}

{{- define "walden.labels" -}}
app.kubernetes.io/name: walden
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* Numbers go through JSON, because Helm would print a large one as 2.68435456e+08. */}}
{{- define "walden.setting" -}}
{{- if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "string" . }}{{ . }}
{{- else if not (kindIs "invalid" .) }}{{ toJson . }}
{{- end }}
{{- end }}

{{- define "walden.pod" -}}
{{- $streams := eq .Values.mode "deployment" -}}
{{- $_ := required "settings.archive is required, such as s3://lake/shop" .Values.settings.archive -}}
{{- if regexMatch "://[^/@]*:[^/@]*@|password\\s*=" (toString .Values.settings.source) -}}
{{- fail "settings.source has a password; put WALDEN_SOURCE or PGPASSWORD in existingSecret" -}}
{{- end -}}
metadata:
  labels: {{- include "walden.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.podAnnotations }}
spec:
  restartPolicy: {{ ternary "Always" "Never" $streams }}
  serviceAccountName: {{ include "walden.name" . }}
  # walden never calls Kubernetes. Workload identity mounts a token of its own.
  automountServiceAccountToken: false
  # A Service named walden would otherwise add WALDEN_* variables.
  enableServiceLinks: false
  # SIGTERM commits what has arrived. A kill after this long loses nothing either.
  terminationGracePeriodSeconds: 60
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: walden
      image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
      {{- if $streams }}
      args: [run, --listen, "0.0.0.0:9187"]
      ports:
        - { name: metrics, containerPort: 9187 }
      livenessProbe:
        httpGet: { path: /healthz, port: metrics }
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: { path: /readyz, port: metrics }
        timeoutSeconds: 5
      {{- else }}
      args: [run, --once]
      {{- end }}
      {{- with .Values.existingSecret }}
      envFrom:
        - secretRef: { name: {{ quote . }} }
      {{- end }}
      env:
        - { name: TMPDIR, value: /spill }
        {{- range $key, $value := .Values.settings }}
        {{- with include "walden.setting" $value }}
        - name: WALDEN_{{ $key | replace "-" "_" | upper }}
          {{- /* Kubernetes expands $(NAME) in a value, and reads $$ as $. */}}
          value: {{ replace "$" "$$" . | quote }}
        {{- end }}
        {{- end }}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
      resources: {{ toJson .Values.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: spill, mountPath: /spill }
        {{- range .Values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: spill
      {{- .Values.spill | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- range .Values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
