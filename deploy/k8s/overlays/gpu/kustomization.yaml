apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: longstride
resources:
  - ../../base
# components:
#   - ../../components/prometheus-operator
#   - ../../components/keda
#   - ../../components/shared-cache
images:
  - name: longstride
    newName: longstride  # where you pushed the image
    newTag: 0.1.0
configMapGenerator:
  - name: longstride-settings
    literals:
      - MODEL=Qwen/Qwen3-8B
      - REVISION=main
      - DRAFT=z-lab/Qwen3-8B-DFlash-b16
      - DRAFT_REVISION=main
      - DEVICE=cuda
patches:
  - path: replica.yaml
