apiVersion: 1

providers:
  - name: eaacd
    type: file
    options:
      path: /etc/grafana/dashboards
