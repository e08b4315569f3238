# prometheus --config.file deploy/prometheus/prometheus.yml
global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: numoe
    file_sd_configs:
      - files: [targets.yml]
