# Prometheus rules. The thresholds are starting points.
groups:
  - name: tensord
    rules:
      - alert: TensordNotServing
        expr: tensord_ready == 0 or absent(tensord_ready)
        for: 5m
        labels: {severity: page}
        annotations: {summary: "A server has not been ready for five minutes, or none reports"}
      - alert: TensordStoreFailing
        expr: sum by (instance) (rate(tensord_calls_total{code="UNAVAILABLE"}[5m])) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Calls keep failing as unavailable. Check the database or the disk"}
      - alert: TensordDataLoss
        # A series starts with its first call, which `increase` would miss.
        expr: >-
          increase(tensord_calls_total{code="DATA_LOSS"}[10m]) > 0 or
          (tensord_calls_total{code="DATA_LOSS"} unless tensord_calls_total offset 10m)
        labels: {severity: page}
        annotations: {summary: "A session is damaged. The log names it"}
      - alert: TensordInternalErrors
        expr: >-
          increase(tensord_calls_total{code="INTERNAL"}[10m]) > 0 or
          (tensord_calls_total{code="INTERNAL"} unless tensord_calls_total offset 10m)
        labels: {severity: ticket}
        annotations: {summary: "A call met a bug. The log has its traceback"}
      - alert: TensordRefusing
        expr: >-
          sum by (instance) (rate(tensord_refusals_total[5m]))
          > 0.01 * sum by (instance) (rate(tensord_calls_total[5m]))
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Over 1% of calls meet a limit. The log names it and the tenant"}
      - alert: TensordNearlyFull
        expr: >-
          tensord_memory_bytes / tensord_memory_limit_bytes > 0.9 or
          tensord_sessions / tensord_sessions_limit > 0.9
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Memory or sessions are within a tenth of their limit"}
      - alert: TensordShortOfCores
        expr: >-
          histogram_quantile(0.9, rate(tensord_queue_seconds_bucket{queue="worker"}[5m])) > 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Steps wait over a second for a thread"}
      - alert: TensordSlowCommits
        expr: histogram_quantile(0.9, rate(tensord_commit_seconds_bucket[5m])) > 0.1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "The disk or the database is slow"}
      - alert: TensordCacheTooSmall
        expr: rate(tensord_evictions_total[15m]) > 0.1 and rate(tensord_compiles_total[15m]) > 0.1
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Programs keep being evicted and compiled. See `tensord cache`"}
      - alert: TensordReloadFailed
        expr: tensord_reload_failed == 1
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The old tokens or certificates are still in use"}
      - alert: TensordBadTokens
        expr: sum by (instance) (rate(tensord_calls_total{code="UNAUTHENTICATED"}[5m])) > 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Somebody keeps calling without a valid token. The log has the peer"}
