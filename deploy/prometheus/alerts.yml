groups:
  - name: numoe
    rules:
      - alert: NumoeDown
        expr: up{job="numoe"} == 0 or absent(up{job="numoe"})  # A pod that was never scheduled is no target.
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The service does not answer.}
      - alert: NumoeWorkerDown
        expr: numoe_worker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Bring the worker back. It then rejoins by itself.}
      - alert: NumoeWorkerRestarting
        expr: increase(numoe_worker_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations: {summary: The worker keeps being lost. The log says why.}
      - alert: NumoeAmxLost
        expr: >
          max by (instance, worker) (numoe_worker_info{isa!="amx"})
          and on (instance, worker) max_over_time(numoe_worker_info{isa="amx"}[1d])
        for: 5m
        labels: {severity: warning}
        annotations: {summary: The worker had AMX and now has not. numoe doctor says why.}
      - alert: NumoeErrors
        expr: >
          sum by (instance) (rate(numoe_requests_total{outcome="error"}[10m]))
          / sum by (instance) (rate(numoe_requests_total[10m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of requests fail. Look in the log for lost workers and for time limits.}
      - alert: NumoeSlowFirstToken
        # Choose a limit that suits your model and your prompts.
        expr: >
          histogram_quantile(0.9, sum by (instance, le) (rate(numoe_time_to_first_token_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of requests wait over a minute. Raise -c, set --cache-dir, or add a replica."}
      - alert: NumoeQueueGrowing
        expr: deriv(numoe_num_requests_waiting[10m]) > 0 and numoe_num_requests_waiting > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests arrive faster than they are answered.}
      - alert: NumoeCacheFull
        expr: avg_over_time(numoe_kv_cache_usage_perc[10m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Requests wait for the KV cache, or are computed again. Raise -c."}
      - alert: NumoeUnevenExperts
        # In the average block, the busiest expert gets over six times its share.
        expr: >
          avg by (instance) (
            max by (instance, layer) (rate(numoe_expert_tokens_total[30m]))
            / (avg by (instance, layer) (rate(numoe_expert_tokens_total[30m])) > 0)
          ) > 6
        for: 30m
        labels: {severity: info}
        annotations: {summary: A few experts do most of the work. Try numoe apply --rebalance.}
