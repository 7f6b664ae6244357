apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: longstride-replica
spec:
  scaleTargetRef: {name: longstride-replica}
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      # A replica takes minutes to start, and its prefix cache ends with it.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Pods, value: 2, periodSeconds: 300}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  # Thresholds are for each replica, and the trigger that asks for more replicas wins.
  triggers:
    - name: queued
      type: prometheus
      metadata:
        serverAddress: &prometheus http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(longstride_requests_queued{namespace="$(NAMESPACE)"}[1m]))
        threshold: "4"
        ignoreNullValues: "false"  # Missing metrics must not read as an empty queue.
    # Keeps the replicas that have just emptied the queue.
    - name: running
      type: prometheus
      metadata:
        serverAddress: *prometheus
        query: sum(avg_over_time(longstride_requests_running{namespace="$(NAMESPACE)"}[1m]))
        threshold: "24"
        ignoreNullValues: "false"
