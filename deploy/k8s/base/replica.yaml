# pods.yaml adds the image, the settings, the caches and the security context.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride-replica
spec:
  replicas: 2
  minReadySeconds: 40  # Routers find a new replica only when their cached DNS answer expires.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &replica
      app.kubernetes.io/name: longstride
      app.kubernetes.io/component: replica
  template:
    metadata:
      labels: *replica
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *replica}
      containers:
        # The device plugin gives a GPU to one container, so the scheduler and both workers are
        # processes of this one.
        - name: longstride
          args:
            - replica
            - $(MODEL)
            - --revision=$(REVISION)
            - --draft=$(DRAFT)
            - --draft-revision=$(DRAFT_REVISION)
            - --device=$(DEVICE)
            - --host=0.0.0.0
            - --metrics-port=9090
            - --scheduler-address=0.0.0.0:50052
            - --service-secret-file=/keys/service-secret
            - --drain-seconds=60
            - --state-dir=/tmp/state  # A restarted container keeps its weight updates.
          ports:
            - {name: scheduler, containerPort: 50052}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360  # 30 minutes to download, load and compile
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            terminationGracePeriodSeconds: 10  # A frozen replica has nothing to drain.
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - name: keys
          secret:
            secretName: longstride
            defaultMode: 0440
            items:
              - {key: service-secret, path: service-secret}
---
# Headless: its name resolves to every ready replica, and routers choose among them.
apiVersion: v1
kind: Service
metadata:
  name: longstride-replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: longstride
    app.kubernetes.io/component: replica
  ports:
    - {name: scheduler, port: 50052, targetPort: scheduler}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: longstride-replica
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: longstride
      app.kubernetes.io/component: replica
