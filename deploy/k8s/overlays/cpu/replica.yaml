apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride-replica
spec:
  template:
    spec:
      containers:
        - name: longstride
          env:
            - name: OMP_NUM_THREADS  # Or torch starts a thread for each of the node's cores.
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            # The weights in float32, a KV pool of up to 4 GiB, and the processes themselves.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 4Gi}
            limits: {memory: 8Gi}
