# pods.yaml adds the image, the settings, the caches and the security context.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride-router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &router
      app.kubernetes.io/name: longstride
      app.kubernetes.io/component: router
  template:
    metadata:
      labels: *router
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *router}
      containers:
        - name: longstride
          args:
            - router
            - $(MODEL)
            - --revision=$(REVISION)
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=50051
            - --replicas=longstride-replicas:50052
            - --api-key-file=/keys/api-keys
            - --service-secret-file=/keys/service-secret
            - --drain-seconds=60
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # Nodes go on sending calls until they learn of the pod's end.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
      volumes:
        - name: keys
          secret:
            secretName: longstride
            defaultMode: 0440
            items:
              - {key: api-keys, path: api-keys}
              - {key: service-secret, path: service-secret}
---
apiVersion: v1
kind: Service
metadata:
  name: longstride
spec:
  selector:
    app.kubernetes.io/name: longstride
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: longstride-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: longstride
      app.kubernetes.io/component: router
