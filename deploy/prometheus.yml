# Scrapes a Ballast server on this machine: prometheus --config.file=deploy/prometheus.yml
# If port 7471 was taken, $BALLAST_HOME/endpoint.json has the address in use.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: ballast
    static_configs:
      - targets: ["127.0.0.1:7471"]
