# prometheus --config.file deploy/prometheus/prometheus.yml
# Tokens a second: rate(numoe_generation_tokens_total[1m])
scrape_configs:
  - job_name: numoe
    scrape_interval: 5s
    static_configs:
      - targets: ["127.0.0.1:8080"]
