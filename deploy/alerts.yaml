# The thresholds are starting points. alerts.test.yaml shows what fires and what does not.
groups:
  - name: eaacd
    rules:
      # A risk file's guarantee holds only for traffic like the questions that it was tuned on.
      # The past week stands in for those questions. To catch a slow drift too, replace the second
      # ratio by the mean risk that `eaacd tune --risk` predicted.
      - alert: EaacdRiskDrift
        expr: |
          abs(
            sum by (model_name, method) (rate(eaacd_risk_sum[1h]))
              / sum by (model_name, method) (rate(eaacd_risk_count[1h]))
            - sum by (model_name, method) (rate(eaacd_risk_sum[7d] offset 1h))
              / sum by (model_name, method) (rate(eaacd_risk_count[7d] offset 1h))
          ) > 0.1
          and sum by (model_name, method) (increase(eaacd_risk_count[1h])) > 200
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The mean risk of {{ $labels.model_name }} has moved by {{ $value | printf "%.2f" }}.
          description: >-
            The traffic may no longer be like the questions that certified the threshold. Label a
            sample of it, and check with `eaacd eval --risk-model`.
      - alert: EaacdSelfCheckFailed
        expr: eaacd_self_check_failed == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model_name }} is served although its self-check failed."
          description: Answers may be wrong. The server's log names the check and what to try.
      # The share of the last half hour's sentences that were flagged, against the week before.
      - alert: EaacdFlagsJumped
        expr: |
          sum by (model_name) (rate(eaacd_flagged_sentences_total[30m]))
            / sum by (model_name) (rate(eaacd_judged_sentences_total[30m]))
          - sum by (model_name) (rate(eaacd_flagged_sentences_total[7d] offset 1h))
            / sum by (model_name) (rate(eaacd_judged_sentences_total[7d] offset 1h))
          > 0.1
          and sum by (model_name) (increase(eaacd_judged_sentences_total[30m])) > 200
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: More of {{ $labels.model_name }}'s sentences are flagged than in the past week.
          description: >-
            Look for a change in the prompt, the retrieval or the model. `eaacd audit` on a recent
            log shows whether more is made up.
      - alert: EaacdCheckerFailing
        expr: sum by (model_name, instance) (increase(eaacd_checker_failures_total[10m])) > 0
        labels:
          severity: critical
        annotations:
          summary: Requests to {{ $labels.instance }} fail because its checker is down or overloaded.
          description: The server's log says why a checker stopped. If none did, add replicas.
      # A burst drains within seconds, so this takes the queue's lowest point. Requests fail at 2,048.
      - alert: EaacdCheckerQueueGrowing
        expr: min_over_time(eaacd_checker_queue[5m]) > 100
        labels:
          severity: warning
        annotations:
          summary: The checker of {{ $labels.instance }} is falling behind.
          description: Judged replies are late, and will fail once the queue is full. Add replicas.
