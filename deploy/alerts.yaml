# Examples.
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
          summary: The mean risk of {{ $labels.model_name }} has moved by {{ $value | humanize }}.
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
