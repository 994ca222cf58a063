# For a scrape job named walden. docs/operations.md says what to do about each alert.
groups:
  - name: walden
    rules:
      # A pod that is gone leaves no target to be down.
      - alert: WaldenDown
        expr: up{job="walden"} == 0 or absent(up{job="walden"})
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "walden does not answer, and its slot keeps WAL." }

      # Long enough for a restart or a failover of the source.
      - alert: WaldenNotStreaming
        expr: walden_streaming == 0
        for: 10m
        labels: { severity: critical }
        annotations: { summary: "walden runs, but is not streaming." }

      # On an idle source this time moves only every 10 minutes.
      - alert: WaldenBehind
        expr: time() - walden_complete_through_timestamp_seconds > 30 * 60
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The archive is over 30 minutes behind the source." }

      # Set this well below the free space on the source's WAL disk.
      - alert: WaldenRetainsWal
        expr: walden_slot_retained_bytes > 10 * 1024 ^ 3
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The slot keeps over 10 GiB of WAL." }

      # A share, so that it suits any max_slot_wal_keep_size. Without that limit it never fires.
      - alert: WaldenSlotNearlyLost
        expr: walden_slot_safe_bytes < 0.25 * (walden_slot_safe_bytes + walden_slot_retained_bytes)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The slot has under a quarter of its room left. Losing it makes a hole." }

      # Half the default autovacuum_freeze_max_age.
      - alert: WaldenCatalogXminOld
        expr: walden_slot_catalog_xmin_age > 100e6
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The slot has held back vacuum of the catalog for over 100 million transactions." }

      # The snapshot that walden takes by itself ends this, so give it time.
      - alert: WaldenTableStateUnknown
        expr: walden_tables_unknown > 0
        for: 1h
        labels: { severity: warning }
        annotations: { summary: "A table's state cannot be replayed." }

      # A migration may make a table first and its key a moment later.
      - alert: WaldenTableLeftOut
        expr: walden_tables_left_out > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "A table is not being archived." }

      # One failure may be a passing outage of the store. increase() extrapolates, hence round().
      - alert: WaldenBackgroundTaskFailing
        expr: round(increase(walden_background_failures_total[3h])) >= 2
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.task }} task has failed more than once in 3 hours." }
