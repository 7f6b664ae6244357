# Each case checks that an alert is silent at one time and fires at a later one.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: routers vanish
    interval: 1m
    input_series:
      - series: longstride_open_requests
        values: "0x10 stale"
    alert_rule_test:
      - {alertname: LongstrideAbsent, eval_time: 10m}
      - alertname: LongstrideAbsent
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router reports metrics.
              runbook: docs/operations.md#longstrideabsent
  - name: one model's pods vanish, and another's routers never come up
    interval: 1m
    input_series:
      - series: longstride_open_requests{namespace="healthy"}
        values: "0x30"
      - series: longstride_open_requests{namespace="gone"}
        values: "0x10 stale"
      - series: up{job="longstride", namespace="new"}
        values: "_x10 0x20"
      - series: up{job="other", namespace="other"}
        values: "0x30"
    alert_rule_test:
      - {alertname: LongstrideAbsent, eval_time: 10m}
      - alertname: LongstrideAbsent
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: gone}
            exp_annotations:
              summary: No router reports metrics.
              runbook: docs/operations.md#longstrideabsent
          - exp_labels: {severity: critical, namespace: new}
            exp_annotations:
              summary: No router reports metrics.
              runbook: docs/operations.md#longstrideabsent
  - name: nothing is scraped at all
    interval: 1m
    input_series:
      - series: up{job="other"}
        values: "1x10"
    alert_rule_test:
      - alertname: LongstrideAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router reports metrics.
              runbook: docs/operations.md#longstrideabsent
  - name: one router without replicas is not enough
    interval: 1m
    input_series:
      - series: longstride_replicas{namespace="a", instance="a", state="ready"}
        values: "0x20"
      - series: longstride_replicas{namespace="a", instance="b", state="ready"}
        values: "2x10 0x10"
      - series: longstride_replicas{namespace="b", instance="a", state="ready"}
        values: "2x20"
    alert_rule_test:
      - {alertname: LongstrideNoReplica, eval_time: 10m}
      - alertname: LongstrideNoReplica
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: No router has a ready replica.
              runbook: docs/operations.md#longstridenoreplica
  - name: callers' mistakes neither raise nor hide it
    interval: 1m
    input_series:
      - series: longstride_requests_total{namespace="a", outcome="ok"}
        values: "0+100x30"
      - series: longstride_requests_total{namespace="a", outcome="unauthorized"}
        values: "0+9000x30"
      - series: longstride_requests_total{namespace="a", outcome="error"}
        values: "0+1x15 35+20x15"
      - series: longstride_requests_total{namespace="b", outcome="ok"}
        values: "0+9000x30"
    alert_rule_test:
      - {alertname: LongstrideErrors, eval_time: 15m}
      - alertname: LongstrideErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations:
              summary: More than 5% of calls fail.
              runbook: docs/operations.md#longstrideerrors
  - name: an idle replica is not frozen
    interval: 1m
    input_series:
      - series: longstride_requests_running{instance="a"}
        values: "3x20"
      - series: longstride_rounds_total{instance="a"}
        values: "0+100x10 1000x10"
      - series: longstride_requests_running{instance="idle"}
        values: "0x20"
      - series: longstride_rounds_total{instance="idle"}
        values: "7x20"
    alert_rule_test:
      - {alertname: LongstrideFrozen, eval_time: 10m}
      - alertname: LongstrideFrozen
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: A replica has requests but finishes no round.
              runbook: docs/operations.md#longstridefrozen
  - name: a paused replica is not frozen, but may be forgotten
    interval: 1m
    input_series:
      - series: longstride_requests_running{instance="a"}
        values: "3x40"
      - series: longstride_rounds_total{instance="a"}
        values: "7x40"
      - series: longstride_paused{instance="a"}
        values: "1x40"
    alert_rule_test:
      - {alertname: LongstrideFrozen, eval_time: 20m}
      - {alertname: LongstridePaused, eval_time: 20m}
      - alertname: LongstridePaused
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica has been paused for a long time.
              runbook: docs/operations.md#longstridepaused
  - name: a replica keeps failing to load, beside a healthy one and another job
    interval: 1m
    input_series:
      - series: up{job="longstride", instance="a"}
        values: "1x9 0x9 1x9 0x9"
      - series: up{job="longstride", instance="healthy"}
        values: "1x40"
      - series: longstride_requests_queued{job="longstride", instance="healthy"}
        values: "0x40"
      - series: up{job="other"}
        values: "0x40"
    alert_rule_test:
      - {alertname: LongstrideInstanceDown, eval_time: 25m}
      - alertname: LongstrideInstanceDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: longstride, instance: a}
            exp_annotations:
              summary: A router or replica is unreachable or never finishes loading.
              runbook: docs/operations.md#longstrideinstancedown
  - name: another namespace has an instance of the same name
    interval: 1m
    input_series:
      - series: up{job="longstride", namespace="a", instance="replica-0"}
        values: "0x40"
      - series: up{job="longstride", namespace="b", instance="replica-0"}
        values: "1x40"
      - series: longstride_requests_queued{job="longstride", namespace="b", instance="replica-0"}
        values: "0x40"
    alert_rule_test:
      - alertname: LongstrideInstanceDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: longstride, namespace: a, instance: replica-0}
            exp_annotations:
              summary: A router or replica is unreachable or never finishes loading.
              runbook: docs/operations.md#longstrideinstancedown
  - name: a mismatch outlasts a rollout
    interval: 1m
    input_series:
      - series: longstride_replicas{namespace="a", state="refused"}
        values: "1x40"
    alert_rule_test:
      - {alertname: LongstrideReplicaRefused, eval_time: 20m}
      - alertname: LongstrideReplicaRefused
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: A router refuses a replica. Its log says why.
              runbook: docs/operations.md#longstridereplicarefused
  - name: a drafter restarts three times
    interval: 1m
    input_series:
      - series: longstride_restarts_total{instance="a", service="draft-worker"}
        values: "0x30 1x4 2x4 3x9"
    alert_rule_test:
      - {alertname: LongstrideRestarts, eval_time: 39m}
      - alertname: LongstrideRestarts
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica or one of its services keeps restarting.
              runbook: docs/operations.md#longstriderestarts
  - name: a container restarts three times
    interval: 1m
    input_series:
      - series: longstride_rounds_total{instance="a"}
        values: "0+9x5 0+9x5 0+9x5 0+9x5"
    alert_rule_test:
      - {alertname: LongstrideRestarts, eval_time: 15m}
      - alertname: LongstrideRestarts
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica or one of its services keeps restarting.
              runbook: docs/operations.md#longstriderestarts
  - name: one burst is not enough
    interval: 1m
    input_series:
      - series: longstride_requests_total{namespace="a", outcome="overloaded"}
        values: "0 50x9 60+10x10"
    alert_rule_test:
      - {alertname: LongstrideOverloaded, eval_time: 7m}
      - alertname: LongstrideOverloaded
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: Calls are refused because the queues are full.
              runbook: docs/operations.md#longstrideoverloaded
  - name: half of the outputs become slow
    interval: 1m
    input_series:
      - series: longstride_time_to_first_token_seconds_bucket{namespace="a", le="1.0"}
        values: "0+100x15 1550+50x20"
      - series: longstride_time_to_first_token_seconds_bucket{namespace="a", le="10.0"}
        values: "0+100x36"
      - series: longstride_time_to_first_token_seconds_bucket{namespace="a", le="+Inf"}
        values: "0+100x36"
    alert_rule_test:
      - {alertname: LongstrideSlowFirstToken, eval_time: 15m}
      - alertname: LongstrideSlowFirstToken
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a}
            exp_annotations:
              summary: More than 5% of outputs wait over 5 s for their first token.
              runbook: docs/operations.md#longstrideslowfirsttoken
  - name: rare retractions are normal
    interval: 1m
    input_series:
      - series: longstride_retractions_total{instance="a"}
        values: "0+1x15 45+30x20"
    alert_rule_test:
      - {alertname: LongstrideKvPoolFull, eval_time: 15m}
      - alertname: LongstrideKvPoolFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica keeps retracting requests for lack of KV pages.
              runbook: docs/operations.md#longstridekvpoolfull
  - name: a change of link is no loss
    interval: 1m
    input_series:
      - series: longstride_link{instance="a", kind="cuda-ipc"}
        values: "1 0x30"
      - series: longstride_link{instance="a", kind="grpc"}
        values: "0 1x14 0x15"
    alert_rule_test:
      - {alertname: LongstrideDrafterLost, eval_time: 15m}
      - alertname: LongstrideDrafterLost
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica has lost its draft worker and decodes plainly.
              runbook: docs/operations.md#longstridedrafterlost
  - name: one replica's acceptance falls, beside a sound one and a model that is always low
    interval: 1m
    input_series:
      - series: longstride_trees_total{namespace="a", instance="fell", drafter="model"}
        values: "0+100x180"
      - series: longstride_tree_hits_total{namespace="a", instance="fell", drafter="model"}
        values: "0+70x120 8420+20x59"
      - series: longstride_trees_total{namespace="a", instance="sound", drafter="model"}
        values: "0+900x180"
      - series: longstride_tree_hits_total{namespace="a", instance="sound", drafter="model"}
        values: "0+630x180"
      - series: longstride_trees_total{namespace="b", instance="low", drafter="model"}
        values: "0+900x180"
      - series: longstride_tree_hits_total{namespace="b", instance="low", drafter="model"}
        values: "0+180x180"
    alert_rule_test:
      - {alertname: LongstrideAcceptanceFell, eval_time: 125m}
      - alertname: LongstrideAcceptanceFell
        eval_time: 165m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, instance: fell, drafter: model}
            exp_annotations:
              summary: A replica accepts far fewer of its drafts than usual.
              runbook: docs/operations.md#longstrideacceptancefell
  - name: a local server's acceptance falls, and the budget leaves only trials
    interval: 1m
    input_series:
      - series: longstride_trees_total{drafter="model"}
        values: "0+1000x120 120010+10x59"
      - series: longstride_tree_hits_total{drafter="model"}
        values: "0+700x120 84002+2x59"
    alert_rule_test:
      - {alertname: LongstrideAcceptanceFell, eval_time: 125m}
      - alertname: LongstrideAcceptanceFell
        eval_time: 165m
        exp_alerts:
          - exp_labels: {severity: warning, drafter: model}
            exp_annotations:
              summary: A replica accepts far fewer of its drafts than usual.
              runbook: docs/operations.md#longstrideacceptancefell
  - name: load turns drafts off or leaves only suffix matching, or traffic ends
    interval: 1m
    input_series:
      - series: longstride_trees_total{instance="loaded", drafter="model"}
        values: "0+1000x120 120010+10x59"
      - series: longstride_tree_hits_total{instance="loaded", drafter="model"}
        values: "0+700x120 84007+7x59"
      - series: longstride_trees_total{instance="loaded", drafter="suffix"}
        values: "0x120 900+900x59"
      - series: longstride_tree_hits_total{instance="loaded", drafter="suffix"}
        values: "0x120 45+45x59"
      - series: longstride_trees_total{instance="idle", drafter="model"}
        values: "0+1000x120 120000x59"
      - series: longstride_tree_hits_total{instance="idle", drafter="model"}
        values: "0+700x120 84000x59"
      - series: longstride_trees_total{instance="few", drafter="model"}
        values: "0+1000x120 120001+1x59"
      - series: longstride_tree_hits_total{instance="few", drafter="model"}
        values: "0+700x120 84000x59"
    alert_rule_test:
      - {alertname: LongstrideAcceptanceFell, eval_time: 140m}
      - {alertname: LongstrideAcceptanceFell, eval_time: 155m}
      - {alertname: LongstrideAcceptanceFell, eval_time: 175m}
  - name: a draft model is wrong from the start
    interval: 1m
    input_series:
      - series: longstride_trees_total{drafter="model"}
        values: "0+50x30"
      - series: longstride_tree_hits_total{drafter="model"}
        values: "0+1x30"
    alert_rule_test:
      - alertname: LongstrideAcceptanceFell
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, drafter: model}
            exp_annotations:
              summary: A replica accepts far fewer of its drafts than usual.
              runbook: docs/operations.md#longstrideacceptancefell
