apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: longstride
spec:
  jobLabel: app.kubernetes.io/name  # The alerts expect job="longstride".
  selector:
    matchLabels: {app.kubernetes.io/name: longstride}
  podMetricsEndpoints:
    - {port: http, interval: 15s}  # routers
    - {port: metrics, interval: 15s}  # replicas
