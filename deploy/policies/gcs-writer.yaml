# gcloud iam roles create waldenWriter --project PROJECT --file gcs-writer.yaml
# Grant it on a bucket of walden's own: a condition on object names does not cover listing.
title: walden writer
stage: GA
includedPermissions:
  - storage.objects.create
  - storage.objects.delete
  - storage.objects.get
  - storage.objects.list
