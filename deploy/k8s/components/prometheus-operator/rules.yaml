# Generated from deploy/grafana/alerts.yaml by `make dashboard`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: longstride
spec:
  groups:
    - name: longstride
      rules:
        - alert: LongstrideAbsent
          expr: absent(longstride_open_requests)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: No router reports metrics.}
        - alert: LongstrideNoReplica
          expr: max by (namespace) (longstride_replicas{state="ready"}) == 0
          for: 2m
          labels: {severity: critical}
          annotations: {summary: No router has a ready replica.}
        - alert: LongstrideErrors
          expr: |
            sum by (namespace) (rate(longstride_requests_total{outcome=~"error|unavailable"}[5m]))
              / sum by (namespace) (rate(longstride_requests_total{outcome=~"ok|error|unavailable"}[5m]))
              > 0.05
          for: 5m
          labels: {severity: critical}
          annotations: {summary: More than 5% of calls fail.}
        - alert: LongstrideFrozen
          expr: longstride_requests_running > 0 and rate(longstride_rounds_total[2m]) == 0
          for: 2m
          labels: {severity: critical}
          annotations: {summary: A replica has requests but finishes no round.}
        - alert: LongstrideInstanceDown
          expr: |
            up{job="longstride"}
              unless on (instance) (longstride_open_requests or longstride_requests_queued)
          for: 30m
          labels: {severity: warning}
          annotations: {summary: A router or replica is unreachable or never finishes loading.}
        - alert: LongstrideReplicaRefused
          expr: max by (namespace) (longstride_replicas{state="refused"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations: {summary: A router refuses a replica. Its log says why.}
        - alert: LongstrideRestarts
          expr: |
            sum without (service) (increase(longstride_restarts_total[30m])) > 2.5
              or resets(longstride_rounds_total[30m]) > 2
          labels: {severity: warning}
          annotations: {summary: A replica or one of its services keeps restarting.}
        - alert: LongstrideOverloaded
          expr: sum by (namespace) (rate(longstride_requests_total{outcome="overloaded"}[2m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: Calls are refused because the queues are full.}
        - alert: LongstrideSlowFirstToken
          expr: |
            histogram_quantile(0.95,
              sum by (namespace, le) (rate(longstride_time_to_first_token_seconds_bucket[5m]))) > 5
          for: 10m
          labels: {severity: warning}
          annotations: {summary: More than 5% of outputs wait over 5 s for their first token.}
        - alert: LongstrideKvPoolFull
          expr: rate(longstride_retractions_total[5m]) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations: {summary: A replica keeps retracting requests for lack of KV pages.}
        - alert: LongstrideDrafterLost
          expr: max without (kind) (longstride_link) == 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: A replica has lost its draft worker and decodes plainly.}
