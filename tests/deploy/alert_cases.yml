# promtool test rules. Each alert is silent at one time, and fires at a later one.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="numoe", instance="a"}', values: 1x9 0x9}
    alert_rule_test:
      - {alertname: NumoeDown, eval_time: 9m}
      - alertname: NumoeDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: numoe, instance: a}
            exp_annotations: {summary: The service does not answer.}
  - interval: 1m
    input_series:
      - {series: 'up{job="another", instance="a"}', values: 1x19}
    alert_rule_test:
      - alertname: NumoeDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: numoe}
            exp_annotations: {summary: The service does not answer.}
  - interval: 1m
    input_series:
      - {series: 'numoe_worker_up{worker="w"}', values: 1 0 1x7 0x9}
    alert_rule_test:
      - {alertname: NumoeWorkerDown, eval_time: 3m}
      - alertname: NumoeWorkerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, worker: w}
            exp_annotations: {summary: Bring the worker back. It then rejoins by itself.}
  - interval: 1m
    input_series:
      - {series: 'numoe_worker_restarts_total{worker="w"}', values: 0x9 1x9 2 3x9}
    alert_rule_test:
      - {alertname: NumoeWorkerRestarting, eval_time: 15m}
      - alertname: NumoeWorkerRestarting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, worker: w}
            exp_annotations: {summary: The worker keeps being lost. The log says why.}
  - interval: 1m
    input_series:
      - {series: 'numoe_worker_info{instance="a", worker="w", isa="amx"}', values: 1x9 stale}
      - {series: 'numoe_worker_info{instance="a", worker="w", isa="avx2"}', values: _x10 1x19}
      - {series: 'numoe_worker_info{instance="a", worker="never", isa="avx2"}', values: 1x29}
    alert_rule_test:
      - {alertname: NumoeAmxLost, eval_time: 9m}
      - alertname: NumoeAmxLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: w}
            exp_annotations: {summary: The worker had AMX and now has not. numoe doctor says why.}
  - interval: 1m
    input_series:
      - {series: 'numoe_num_requests_waiting{instance="a"}', values: 20x29 20+2x30}
    alert_rule_test:
      - {alertname: NumoeQueueGrowing, eval_time: 29m}
      - alertname: NumoeQueueGrowing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Requests arrive faster than they are answered.}
  - interval: 1m
    input_series:
      - {series: 'numoe_kv_cache_usage_perc{instance="a"}', values: 0.5x9 1 0.5x9 0.95x30}
    alert_rule_test:
      - {alertname: NumoeCacheFull, eval_time: 19m}
      - alertname: NumoeCacheFull
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Requests wait for the KV cache, or are computed again. Raise -c."}
  - interval: 1m
    input_series:
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="0"}', values: 0+10x60 600+9000x90}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="1"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="2"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="3"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="4"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="5"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="6"}', values: 0+10x150}
      - {series: 'numoe_expert_tokens_total{instance="a", layer="0", expert="7"}', values: 0+10x150}
    alert_rule_test:
      - {alertname: NumoeUnevenExperts, eval_time: 59m}
      - alertname: NumoeUnevenExperts
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: A few experts do most of the work. Try numoe apply --rebalance.}
  - interval: 1m
    input_series:
      - {series: 'numoe_requests_total{instance="a", outcome="stop"}', values: 0+10x39}
      - {series: 'numoe_requests_total{instance="a", outcome="error"}', values: 0x14 1+2x24}
      - {series: 'numoe_time_to_first_token_seconds_bucket{instance="a", le="60"}', values: 0+10x14 145+5x24}
      - {series: 'numoe_time_to_first_token_seconds_bucket{instance="a", le="100"}', values: 0+10x39}
      - {series: 'numoe_time_to_first_token_seconds_bucket{instance="a", le="+Inf"}', values: 0+10x39}
    alert_rule_test:
      - {alertname: NumoeErrors, eval_time: 14m}
      - {alertname: NumoeSlowFirstToken, eval_time: 14m}
      - alertname: NumoeErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: Over 5% of requests fail. Look in the log for lost workers and for time limits.}
      - alertname: NumoeSlowFirstToken
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "A tenth of requests wait over a minute. Raise -c, set --cache-dir, or add a replica."}
