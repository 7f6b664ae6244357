apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: longstride
resources:
  - ../gpu  # which names the image
# components:
#   - ../../components/prometheus-operator
#   - ../../components/keda
#   - ../../components/shared-cache
configMapGenerator:
  - name: longstride-settings
    behavior: merge
    literals:
      - MODEL=Qwen/Qwen3-32B
      - DRAFT=
patches:
  # --tp must equal the number of GPUs in replica.yaml.
  - target: {kind: Deployment, name: longstride-replica}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tp=2}
  - path: replica.yaml
