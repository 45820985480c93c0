# For `promtool test rules`. Each alert has a case that fires it and one that must not.
rule_files: [../../deploy/helm/tierserve/monitoring/alerts.yaml]

tests:
  - name: a tenth of budgets missed, over two tiers, from minute 20
    interval: 1m
    input_series:
      - {series: 'tierserve_budgets_total{job="tierserve",tier="max",outcome="met"}', values: 0+90x60}
      - {series: 'tierserve_budgets_total{job="tierserve",tier="low",outcome="missed"}', values: 0x19 0+10x40}
    alert_rule_test:
      - {alertname: TierserveBudgetsMissed, eval_time: 28m}
      - alertname: TierserveBudgetsMissed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: tierserve, severity: critical}
            exp_annotations: {summary: 10% of accepted requests miss their latency budget}
      - {alertname: TierserveBudgetsRejected, eval_time: 40m}

  - name: overload that is turned away, while 98% of the rest keep their budgets
    interval: 1m
    input_series:
      - {series: 'tierserve_budgets_total{job="tierserve",outcome="met"}', values: 0+98x60}
      - {series: 'tierserve_budgets_total{job="tierserve",outcome="missed"}', values: 0+2x60}
      - {series: 'tierserve_budgets_total{job="tierserve",outcome="rejected"}', values: 0+300x60}
    alert_rule_test:
      - {alertname: TierserveBudgetsMissed, eval_time: 40m}
      - alertname: TierserveBudgetsRejected
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: tierserve, severity: warning}
            exp_annotations: {summary: 75% of requests with a latency budget are turned away}

  - name: a stray impossible budget on a quiet server
    interval: 1m
    input_series:
      - {series: 'tierserve_budgets_total{job="tierserve",outcome="missed"}', values: 0+0.5x60}
      - {series: 'tierserve_budgets_total{job="tierserve",outcome="rejected"}', values: 0+0.5x60}
    alert_rule_test:
      - {alertname: TierserveBudgetsMissed, eval_time: 40m}
      - {alertname: TierserveBudgetsRejected, eval_time: 40m}

  - name: half of the tokens degraded, for good in one namespace and for a burst in another
    interval: 1m
    input_series:
      - {series: 'tierserve_generation_tokens_total{job="tierserve",namespace="full"}', values: 0+1000x60}
      - {series: 'tierserve_degraded_tokens_total{job="tierserve",namespace="full"}', values: 0+500x60}
      - {series: 'tierserve_generation_tokens_total{job="tierserve",namespace="burst"}', values: 0+1000x60}
      - {series: 'tierserve_degraded_tokens_total{job="tierserve",namespace="burst"}', values: 0+500x20 10000x40}
    alert_rule_test:
      - {alertname: TierserveDegraded, eval_time: 25m}
      - alertname: TierserveDegraded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: tierserve, namespace: full, severity: warning}
            exp_annotations: {summary: Load has pushed 50% of tokens to a lower tier for 30 minutes}

  - name: one replica dies at minute 5, one is restarted once, and one again and again
    interval: 1m
    input_series:
      - {series: 'up{job="tierserve",instance="dead"}', values: 1x4 0x20}
      - {series: 'up{job="tierserve",instance="once"}', values: 1x8 0 1x20}
      - {series: 'up{job="other",instance="other"}', values: 0x30}
      - {series: 'process_start_time_seconds{job="tierserve",instance="once"}', values: 0x8 _ 600x20}
      - {series: 'process_start_time_seconds{job="tierserve",instance="loop"}', values: 0x2 180x2 360x2 540x20}
    alert_rule_test:
      - alertname: TierserveEngineDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: tierserve, instance: dead, severity: critical}
            exp_annotations: {summary: dead does not answer}
      - {alertname: TierserveEngineRestarting, eval_time: 4m}
      - alertname: TierserveEngineRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: tierserve, instance: loop, severity: warning}
            exp_annotations: {summary: loop has restarted 3 times in 30 minutes}
      - {alertname: TierserveAbsent, eval_time: 15m}

  - name: a replica that is slow to load, and one that never does
    interval: 1m
    input_series:
      - {series: 'up{job="tierserve",instance="slow"}', values: 0x8 1x20}
      - {series: 'up{job="tierserve",instance="never"}', values: 0x30}
    alert_rule_test:
      - {alertname: TierserveEngineDown, eval_time: 8m}
      - alertname: TierserveEngineDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: tierserve, instance: never, severity: critical}
            exp_annotations: {summary: never does not answer}

  - name: a stuck engine, a busy one and an idle one
    interval: 30s
    input_series:
      - {series: 'tierserve_requests_running{job="tierserve",instance="stuck"}', values: 0x20}
      - {series: 'tierserve_requests_waiting{job="tierserve",instance="stuck"}', values: 3x20}
      - {series: 'tierserve_steps_total{job="tierserve",instance="stuck"}', values: 7x20}
      - {series: 'tierserve_requests_running{job="tierserve",instance="busy"}', values: 9x20}
      - {series: 'tierserve_requests_waiting{job="tierserve",instance="busy"}', values: 3x20}
      - {series: 'tierserve_steps_total{job="tierserve",instance="busy"}', values: 0+100x20}
      - {series: 'tierserve_requests_running{job="tierserve",instance="idle"}', values: 0x20}
      - {series: 'tierserve_requests_waiting{job="tierserve",instance="idle"}', values: 0x20}
      - {series: 'tierserve_steps_total{job="tierserve",instance="idle"}', values: 7x20}
    alert_rule_test:
      - {alertname: TierserveEngineStalled, eval_time: 1m}
      - alertname: TierserveEngineStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: tierserve, instance: stuck, severity: critical}
            exp_annotations: {summary: stuck holds requests and takes no steps}

  - name: every replica is gone
    interval: 1m
    input_series:
      - {series: 'up{job="tierserve",instance="last"}', values: 1x4 stale}
    alert_rule_test:
      - alertname: TierserveAbsent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: tierserve, severity: critical}
            exp_annotations: {summary: Prometheus knows of no replica}
