# Scales the replicas on their queues. Needs KEDA, and a Prometheus that scrapes them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
# The queries read this model's namespace. Unlike a replacement, a var sees the outermost overlay's.
configurations:
  - queries.yaml
vars:
  - name: NAMESPACE
    objref: {apiVersion: keda.sh/v1alpha1, kind: ScaledObject, name: longstride-replica}
    fieldref: {fieldPath: metadata.namespace}
patches:
  # Or each apply would undo KEDA's choice.
  - target: {kind: Deployment, name: longstride-replica}
    patch: |
      - {op: remove, path: /spec/replicas}
