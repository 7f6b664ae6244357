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
          # A namespace counts while it has a scrape target, and for a day after its last router.
          expr: |
            (
              count by (namespace) (up{job="longstride"} or last_over_time(longstride_open_requests[1d]))
                unless on (namespace) longstride_open_requests
            ) or on () absent(longstride_open_requests)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No router reports metrics.
            runbook: docs/operations.md#longstrideabsent
        - alert: LongstrideNoReplica
          expr: max by (namespace) (longstride_replicas{state="ready"}) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No router has a ready replica.
            runbook: docs/operations.md#longstridenoreplica
        - alert: LongstrideErrors
          expr: |
            sum by (namespace) (rate(longstride_requests_total{outcome=~"error|unavailable"}[5m]))
              / sum by (namespace) (rate(longstride_requests_total{outcome=~"ok|error|unavailable"}[5m]))
              > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: More than 5% of calls fail.
            runbook: docs/operations.md#longstrideerrors
        - alert: LongstrideFrozen
          expr: |
            longstride_requests_running > 0 and rate(longstride_rounds_total[2m]) == 0
              unless longstride_paused == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: A replica has requests but finishes no round.
            runbook: docs/operations.md#longstridefrozen
        - alert: LongstridePaused
          expr: longstride_paused == 1 and rate(longstride_rounds_total[2m]) == 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A replica has been paused for a long time.
            runbook: docs/operations.md#longstridepaused
        - alert: LongstrideInstanceDown
          expr: |
            up{job="longstride"}
              unless on (namespace, instance) (longstride_open_requests or longstride_requests_queued)
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A router or replica is unreachable or never finishes loading.
            runbook: docs/operations.md#longstrideinstancedown
        - alert: LongstrideReplicaRefused
          expr: max by (namespace) (longstride_replicas{state="refused"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A router refuses a replica. Its log says why.
            runbook: docs/operations.md#longstridereplicarefused
        - alert: LongstrideRestarts
          expr: |
            sum without (service) (increase(longstride_restarts_total[30m])) > 2.5
              or resets(longstride_rounds_total[30m]) > 2
          labels: {severity: warning}
          annotations:
            summary: A replica or one of its services keeps restarting.
            runbook: docs/operations.md#longstriderestarts
        - alert: LongstrideOverloaded
          expr: sum by (namespace) (rate(longstride_requests_total{outcome="overloaded"}[2m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Calls are refused because the queues are full.
            runbook: docs/operations.md#longstrideoverloaded
        - alert: LongstrideSlowFirstToken
          expr: |
            histogram_quantile(0.95,
              sum by (namespace, le) (rate(longstride_time_to_first_token_seconds_bucket[5m]))) > 5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: More than 5% of outputs wait over 5 s for their first token.
            runbook: docs/operations.md#longstrideslowfirsttoken
        - alert: LongstrideKvPoolFull
          expr: rate(longstride_retractions_total[5m]) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A replica keeps retracting requests for lack of KV pages.
            runbook: docs/operations.md#longstridekvpoolfull
        - alert: LongstrideDrafterLost
          expr: max without (kind) (longstride_link) == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A replica has lost its draft worker and decodes plainly.
            runbook: docs/operations.md#longstridedrafterlost
        - alert: LongstrideAcceptanceFell
          # Of each tree's likeliest draft, whose chance does not depend on how many nodes the budget
          # allows. A replica is held to half of its namespace's usual rate, and a draft model to 10%.
          expr: |
            (
              increase(longstride_tree_hits_total[30m]) / increase(longstride_trees_total[30m])
                < on (namespace, drafter) group_left () 0.5
                  * sum by (namespace, drafter) (increase(longstride_tree_hits_total[1d] offset 30m))
                  / sum by (namespace, drafter) (increase(longstride_trees_total[1d] offset 30m))
              or increase(longstride_tree_hits_total{drafter="model"}[30m])
                / increase(longstride_trees_total{drafter="model"}[30m]) < 0.1
            ) and increase(longstride_trees_total[30m]) > 100
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A replica accepts far fewer of its drafts than usual.
            runbook: docs/operations.md#longstrideacceptancefell
