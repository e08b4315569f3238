# NUMOE_TOKEN=... GRAFANA_PASSWORD=... docker compose -f deploy/docker/compose.yaml up
# The API is then on 127.0.0.1:8080, and Grafana on 127.0.0.1:3000.
services:
  numoe:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    command:
      - serve
      - --model=${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --grpc=0.0.0.0:50051
      - --http=0.0.0.0:8080
      - --metrics-listen=0.0.0.0:9091
    environment:
      NUMOE_TOKEN: ${NUMOE_TOKEN:?choose a token for clients}
      NUMOE_ADMIN_TOKEN: ${NUMOE_ADMIN_TOKEN:-}
    cap_add: [SYS_NICE]  # Without it, Docker does not let a worker bind its memory to its node.
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    volumes: ["models:/models"]
    stop_grace_period: 30s
    restart: unless-stopped
  prometheus:
    image: prom/prometheus:v2.42.0
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./targets.yml:/etc/prometheus/targets.yml:ro
  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/numoe.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/numoe.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/numoe.json:ro
volumes:
  models:
