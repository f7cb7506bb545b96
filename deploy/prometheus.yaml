global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: eaacd # /metrics is not behind the API key
    static_configs:
      - targets: ["server:8000"]
