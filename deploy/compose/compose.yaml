# The server with Prometheus and Grafana, all on loopback:
#
#     docker compose --file deploy/compose/compose.yaml up --build
name: tierserve

services:
  tierserve:
    build:
      context: ../..
      target: cpu
      args: [TORCH_INDEX]
    environment: # passed on from your shell where set
      - HF_TOKEN
      - TIERSERVE_API_KEY
      - TIERSERVE_DTYPE
      - TIERSERVE_KV_CACHE_MB
      - TIERSERVE_MODEL # one model, or a ladder as a JSON list
      - TIERSERVE_DRAIN_TIMEOUT=45
    stop_grace_period: 50s
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/tierserve/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tierserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/tierserve.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/tierserve.yaml:ro
      - ../helm/tierserve/monitoring/dashboard.json:/etc/grafana/dashboards/tierserve.json:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:
