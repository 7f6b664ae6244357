# Keeps models on one volume for all pods, so that a new pod downloads nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/name=longstride}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: longstride-models}
