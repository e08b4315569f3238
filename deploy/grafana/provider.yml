apiVersion: 1
providers:
  - {name: numoe, type: file, options: {path: /etc/grafana/dashboards}}
