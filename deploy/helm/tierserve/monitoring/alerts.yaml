# Every selector has job="tierserve", which the chart rewrites to match its release.
# docs/deployment.md says what to do about each alert.
groups:
  - name: tierserve
    rules:
      - alert: TierserveBudgetsMissed
        expr: |
          sum by (namespace, job) (rate(tierserve_budgets_total{job="tierserve",outcome="missed"}[5m]))
            / sum by (namespace, job) (rate(tierserve_budgets_total{job="tierserve",outcome!="rejected"}[5m])) > 0.05
          and sum by (namespace, job) (increase(tierserve_budgets_total{job="tierserve",outcome="missed"}[5m])) > 5
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of accepted requests miss their latency budget"

      - alert: TierserveBudgetsRejected
        expr: |
          sum by (namespace, job) (rate(tierserve_budgets_total{job="tierserve",outcome="rejected"}[5m]))
            / sum by (namespace, job) (rate(tierserve_budgets_total{job="tierserve"}[5m])) > 0.05
          and sum by (namespace, job) (increase(tierserve_budgets_total{job="tierserve",outcome="rejected"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests with a latency budget are turned away"

      - alert: TierserveDegraded
        expr: |
          sum by (namespace, job) (rate(tierserve_degraded_tokens_total{job="tierserve"}[5m]))
            / sum by (namespace, job) (rate(tierserve_generation_tokens_total{job="tierserve"}[5m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Load has pushed {{ $value | humanizePercentage }} of tokens to a lower tier for 30 minutes"

      # A server exits when its engine dies, so a dead engine shows as a dead target, or as restarts.
      - alert: TierserveEngineDown
        # A new replica has ten minutes to load.
        expr: |
          up{job="tierserve"} == 0
          and (max_over_time(up{job="tierserve"}[10m]) == 1 or up{job="tierserve"} offset 10m)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: TierserveEngineRestarting
        expr: changes(process_start_time_seconds{job="tierserve"}[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes"

      - alert: TierserveEngineStalled
        expr: |
          tierserve_requests_running{job="tierserve"} + tierserve_requests_waiting{job="tierserve"} > 0
          and rate(tierserve_steps_total{job="tierserve"}[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds requests and takes no steps"

      - alert: TierserveAbsent
        expr: absent(up{job="tierserve"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus knows of no replica
