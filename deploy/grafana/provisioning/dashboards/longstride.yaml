apiVersion: 1
providers:
  - name: longstride
    type: file
    options: {path: /etc/grafana/dashboards}
