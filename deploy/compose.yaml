# One server, with Prometheus and Grafana. Every port is published on the loopback address only.
name: eaacd

services:
  server:
    build: ..
    image: eaacd-vllm:0.2.0
    command:
      - ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --decoding=${DECODING:-eaacd}
      - --tensor-parallel-size=${GPUS:-1}
      - --shutdown-timeout=45
    environment:
      EAACD_DECODING_CONFIG: ${DECODING_CONFIG:-/etc/eaacd-vllm/decoding.json}
      VLLM_API_KEY: ${VLLM_API_KEY:?choose the key that clients must send}
      HF_TOKEN: # passed on if set, for gated models
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - cache:/home/vllm/.cache # the model's weights, the checker's, and compiled kernels
      - type: bind # decoding.json, and the fitted files beside it
        source: ${DECODING_FOLDER:-./config}
        target: /etc/eaacd-vllm
        read_only: true
        bind: { create_host_path: false }
    shm_size: 2gb # vLLM's processes talk through shared memory
    stop_grace_period: 60s
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: "${GPUS:-1}", capabilities: [gpu] }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose the password of Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/eaacd.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/eaacd.yaml:ro
      - ./grafana/providers.yaml:/etc/grafana/provisioning/dashboards/eaacd.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/eaacd.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
  grafana:
