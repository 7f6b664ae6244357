apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride-replica
spec:
  template:
    spec:
      containers:
        - name: longstride
          resources:
            requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 80Gi}
            limits: {nvidia.com/gpu: 2, memory: 96Gi}
      volumes:
        # NCCL passes data through it between GPUs that cannot reach each other's memory.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
