# Scales the replicas on their queues. Needs KEDA, and a Prometheus that scrapes them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
patches:
  # Or each apply would undo KEDA's choice.
  - target: {kind: Deployment, name: longstride-replica}
    patch: |
      - {op: remove, path: /spec/replicas}
