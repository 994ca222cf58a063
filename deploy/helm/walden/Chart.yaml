apiVersion: v2
name: walden
description: Archives a PostgreSQL database's committed changes as Parquet, exactly once
version: 0.1.0
appVersion: "0.1.0"
# For the CronJob's podFailurePolicy.
kubeVersion: ">=1.26.0-0"
