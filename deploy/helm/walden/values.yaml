# deployment streams all the time. cronjob does `run --once` on the schedule.
mode: deployment
# The source keeps all its WAL between two runs, so keep this short.
schedule: "*/15 * * * *"

# Built from deploy/Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: walden
  tag: ""
imagePullSecrets: []

# The keys of walden.toml, passed as WALDEN_* variables. `archive` is required.
settings:
  archive: ""
  log_format: json

# A Secret of yours, whose keys become variables: WALDEN_SOURCE or PGPASSWORD, AWS_SECRET_ACCESS_KEY, ...
existingSecret: ""
# More variables, as in a container: [{name: AWS_REGION, value: eu-west-1}]
env: []
# For certificates and key files.
volumes: []
volumeMounts: []

# The volume for TMPDIR, where large transactions wait. It must be disk. Empty means an emptyDir.
spill: {}

# walden needs settings.memory (256MiB by default) + 64 MB, and twice that while it compacts or
# keeps Iceberg tables. Raise these with it.
resources:
  requests: { cpu: 250m, memory: 768Mi }
  limits: { memory: 768Mi }

serviceAccount:
  # For the cloud's workload identity, which needs no stored key.
  annotations: {}
service:
  annotations: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
