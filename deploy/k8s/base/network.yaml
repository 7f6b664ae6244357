# Denies whatever the policies below do not allow, except DNS and HTTPS for downloading models.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: longstride
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: longstride}
  policyTypes: [Ingress, Egress]
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 443, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: longstride-router
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: longstride, app.kubernetes.io/component: router}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: longstride, app.kubernetes.io/component: replica}
      ports: [{port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: longstride-replica
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: longstride, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: longstride, app.kubernetes.io/component: router}
      ports: [{port: 50052}]
    - from:
        - namespaceSelector: {}  # Prometheus, wherever it runs
      ports: [{port: 9090}]
