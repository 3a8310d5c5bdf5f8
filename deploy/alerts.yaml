# Rules for Prometheus. The first needs the job to be named ledgerserve. Fit the thresholds of latency to your model.
groups:
  - name: ledgerserve
    rules:
      - alert: LedgerserveDown
        expr: up{job="ledgerserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. It is loading, or has exited; its log says which."
      - alert: LedgerserveStalled
        expr: >-
          (sglang:num_running_reqs + sglang:num_queue_reqs)
          * (rate(ledgerserve:steps_total[1m]) == bool 0) * (1 - ledgerserve:paused) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work and finishes no step. /ledger says what it waits for."
      - alert: LedgerserveFailsRequests
        expr: >-
          sum by (instance, model_name) (rate(ledgerserve:failed_requests_total[5m]))
          / sum by (instance, model_name) (rate(sglang:num_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of what it accepts. Its log has the errors."
      - alert: LedgerserveReplicaLost
        expr: max_over_time(ledgerserve:live_dp_ranks[1d]) - ledgerserve:live_dp_ranks > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $value }} DP ranks. If they have used up their restarts, restart it."
      - alert: LedgerserveQueueFull
        expr: rate(ledgerserve:refused_requests_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests because its queue is full. Add servers."
      - alert: LedgerserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (instance, model_name, le) (rate(sglang:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, one request in 20 waits {{ $value | humanizeDuration }} for its first token."
      - alert: LedgerserveSlowTokens
        expr: >-
          histogram_quantile(0.95, sum by (instance, model_name, le) (rate(sglang:inter_token_latency_seconds_bucket[5m]))) > 0.4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.instance }} stall for {{ $value | humanizeDuration }}. Try --target-itl-ms."
      - alert: LedgerserveRetracts
        expr: >-
          sum by (instance, model_name) (rate(sglang:num_retracted_requests_total[10m]))
          / sum by (instance, model_name) (rate(sglang:num_requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} often runs out of KV pages. Raise --memory-budget, or lower --max-running-requests."
      - alert: LedgerserveLeftPaused
        expr: ledgerserve:paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still paused. /continue_generation ends the pause."
