apiVersion: 1
providers:
  - name: tierserve
    type: file
    options: {path: /etc/grafana/dashboards}
