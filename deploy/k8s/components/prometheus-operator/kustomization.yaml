# Scraping, alerts and the dashboard. Needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - rules.yaml
  - ../../../grafana
