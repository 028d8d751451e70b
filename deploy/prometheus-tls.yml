# Scrapes a team's server. The token is a reader's; paths start at this file's folder.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ballast
    scheme: https
    tls_config:
      ca_file: ca.pem
    authorization:
      credentials_file: prometheus.token
    static_configs:
      - targets: ["ballast.example.com:7471"]
