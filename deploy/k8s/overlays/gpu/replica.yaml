apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride-replica
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # A rollout needs no spare GPU.
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: longstride
          resources:
            requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
