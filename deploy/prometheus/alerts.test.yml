rule_files: [alerts.yml]

# Samples are a minute apart. Where there are two instances, only `bad` may fire.
tests:
  - name: a target that is down
    interval: 1m
    input_series:
      - { series: 'up{job="walden", instance="bad"}', values: 0x10 }
      - { series: 'up{job="walden", instance="good"}', values: 1x10 }
      - { series: 'up{job="other"}', values: 0x10 }
    alert_rule_test:
      - { alertname: WaldenDown, eval_time: 4m, exp_alerts: [] }
      - alertname: WaldenDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: walden, instance: bad }
            exp_annotations: { summary: "walden does not answer, and its slot keeps WAL." }

  - name: a target that is gone
    interval: 1m
    input_series:
      - { series: 'up{job="walden"}', values: 1x5 stale }
    alert_rule_test:
      - { alertname: WaldenDown, eval_time: 9m, exp_alerts: [] }
      - alertname: WaldenDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, job: walden }
            exp_annotations: { summary: "walden does not answer, and its slot keeps WAL." }

  - name: a short reconnect is not an outage
    interval: 1m
    input_series:
      - { series: 'walden_streaming{instance="bad"}', values: 0x15 }
      - { series: 'walden_streaming{instance="good"}', values: 0x5 1x10 }
    alert_rule_test:
      - { alertname: WaldenNotStreaming, eval_time: 9m, exp_alerts: [] }
      - alertname: WaldenNotStreaming
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "walden runs, but is not streaming." }

  - name: an idle source is not behind
    interval: 1m
    input_series:
      - { series: 'walden_complete_through_timestamp_seconds{instance="bad"}', values: 0x40 }
      - { series: 'walden_complete_through_timestamp_seconds{instance="good"}', values: 0x9 600x9 1200x9 1800x9 }
    alert_rule_test:
      - { alertname: WaldenBehind, eval_time: 34m, exp_alerts: [] }
      - alertname: WaldenBehind
        eval_time: 39m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The archive is over 30 minutes behind the source." }

  - name: retained WAL
    interval: 1m
    input_series:
      - { series: 'walden_slot_retained_bytes{instance="bad"}', values: 11000000000x20 }
      - { series: 'walden_slot_retained_bytes{instance="good"}', values: 10000000000x20 }
    alert_rule_test:
      - { alertname: WaldenRetainsWal, eval_time: 14m, exp_alerts: [] }
      - alertname: WaldenRetainsWal
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The slot keeps over 10 GiB of WAL." }

  - name: a slot without a limit is never nearly lost
    interval: 1m
    input_series:
      - { series: 'walden_slot_safe_bytes{instance="bad"}', values: 20x5 }
      - { series: 'walden_slot_safe_bytes{instance="good"}', values: 30x5 }
      - { series: 'walden_slot_retained_bytes{instance="bad"}', values: 80x5 }
      - { series: 'walden_slot_retained_bytes{instance="good"}', values: 70x5 }
      - { series: 'walden_slot_retained_bytes{instance="unlimited"}', values: 80x5 }
    alert_rule_test:
      - { alertname: WaldenSlotNearlyLost, eval_time: 1m, exp_alerts: [] }
      - alertname: WaldenSlotNearlyLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: "The slot has under a quarter of its room left. Losing it makes a hole." }

  - name: an old catalog xmin
    interval: 1m
    input_series:
      - { series: 'walden_slot_catalog_xmin_age{instance="bad"}', values: 110000000x20 }
      - { series: 'walden_slot_catalog_xmin_age{instance="good"}', values: 90000000x20 }
    alert_rule_test:
      - { alertname: WaldenCatalogXminOld, eval_time: 14m, exp_alerts: [] }
      - alertname: WaldenCatalogXminOld
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "The slot has held back vacuum of the catalog for over 100 million transactions." }

  - name: a snapshot has time to finish
    interval: 1m
    input_series:
      - { series: 'walden_tables_unknown{instance="bad"}', values: 1x70 }
      - { series: 'walden_tables_unknown{instance="good"}', values: 1x30 0x40 }
    alert_rule_test:
      - { alertname: WaldenTableStateUnknown, eval_time: 59m, exp_alerts: [] }
      - alertname: WaldenTableStateUnknown
        eval_time: 61m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "A table's state cannot be replayed." }

  - name: a table has time to get its key
    interval: 1m
    input_series:
      - { series: 'walden_tables_left_out{instance="bad"}', values: 1x20 }
      - { series: 'walden_tables_left_out{instance="good"}', values: 1x5 0x15 }
    alert_rule_test:
      - { alertname: WaldenTableLeftOut, eval_time: 14m, exp_alerts: [] }
      - alertname: WaldenTableLeftOut
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: "A table is not being archived." }

  - name: one failure is let go
    interval: 1m
    input_series:
      - { series: 'walden_background_failures_total{task="iceberg"}', values: 0x9 1x59 2x20 }
      - { series: 'walden_background_failures_total{task="upkeep"}', values: 0x9 1x80 }
    alert_rule_test:
      - { alertname: WaldenBackgroundTaskFailing, eval_time: 60m, exp_alerts: [] }
      - alertname: WaldenBackgroundTaskFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: warning, task: iceberg }
            exp_annotations: { summary: "The iceberg task has failed more than once in 3 hours." }
