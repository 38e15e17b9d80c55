# Prometheus rules for mqrun. They expect its targets in a job named mqrun.
groups:
  - name: mqrun
    rules:
      - alert: MqrunDown
        expr: up{job="mqrun"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: MqrunDeadLetters
        expr: sum by (consumer) (increase(mqrun_outcomes_total{outcome="dead"}[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} has new dead letters; see `mqrun dead list`"}
      - alert: MqrunQueueBlocked
        expr: mqrun_blocked_queues > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A failing message holds a queue of {{ $labels.consumer }}; see `mqrun status`"}
      - alert: MqrunStalled
        expr: >-
          max by (consumer) (mqrun_lag) > 0 and
          sum by (consumer) (rate(mqrun_outcomes_total{outcome=~"ack|dead"}[5m])) + sum by (consumer) (rate(mqrun_dedup_hits_total[5m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.consumer }} has messages waiting and settles none"}
      - alert: MqrunLag
        # Every member reports the whole group's lag.
        expr: max by (consumer) (mqrun_lag) > 10000
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} is {{ $value }} messages behind"}
      - alert: MqrunHeld
        expr: mqrun_held{cause!~"operator|nacos|group"} == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.consumer }} is held ({{ $labels.cause }})"}
      - alert: MqrunBrokerTrouble
        expr: mqrun_troubles > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.consumer }} has trouble with its broker; see `mqrun status`"}
      - alert: MqrunOutboxGrowing
        expr: mqrun_outbox_rows{state="waiting"} > 100 and delta(mqrun_outbox_rows{state="waiting"}[5m]) >= 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Sends to {{ $labels.broker }} are piling up in its outbox"}
      - alert: MqrunOutboxSetAside
        expr: mqrun_outbox_rows{state="set_aside"} > 0
        labels: {severity: warning}
        annotations: {summary: "The outbox of {{ $labels.broker }} has rows that can never be sent"}
