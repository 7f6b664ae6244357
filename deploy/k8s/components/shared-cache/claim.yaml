apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: longstride-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
