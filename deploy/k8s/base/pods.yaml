# What routers and replicas have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  # A router is not ready until a replica is, so both wait for the model's download.
  progressDeadlineSeconds: 3600
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Covers the router's preStop, --drain-seconds and the workers' exit.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: longstride
          image: longstride:0.1.0
          envFrom:
            - configMapRef: {name: longstride-settings}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}  # Unix sockets, Triton's cache and --state-dir
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {sizeLimit: 16Gi}}
