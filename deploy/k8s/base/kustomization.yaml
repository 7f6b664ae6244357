# Apply an overlay, which names the model and the device.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - router.yaml
  - replica.yaml
  - network.yaml
labels:
  - pairs: {app.kubernetes.io/name: longstride}
patches:
  - path: pods.yaml
    target: {kind: Deployment}
