# gcloud iam roles create waldenReader --project PROJECT --file gcs-reader.yaml
title: walden reader
stage: GA
includedPermissions:
  - storage.objects.get
  - storage.objects.list
