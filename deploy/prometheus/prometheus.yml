global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: streamdrift
    static_configs:
      - targets: ["streamdrift:9464"]
