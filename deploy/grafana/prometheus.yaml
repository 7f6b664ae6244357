global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: longstride
    static_configs:
      - targets: ["127.0.0.1:8000"]
