# promtool test rules deploy/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: flags jump after three hours, but not on a model that is always high, or quiet, or restarted
    interval: 1m
    input_series:
      - series: eaacd_judged_sentences_total{model_name="jumps"}
        values: 0+100x240
      - series: eaacd_flagged_sentences_total{model_name="jumps"}
        values: 0+10x180 1840+40x59
      - series: eaacd_judged_sentences_total{model_name="high"}
        values: 0+100x240
      - series: eaacd_flagged_sentences_total{model_name="high"}
        values: 0+60x240
      - series: eaacd_judged_sentences_total{model_name="quiet"}
        values: 0+2x240
      - series: eaacd_flagged_sentences_total{model_name="quiet"}
        values: 0+0x180 2+2x59
      - series: eaacd_judged_sentences_total{model_name="restarted"}
        values: 0+100x180 0+100x59
      - series: eaacd_flagged_sentences_total{model_name="restarted"}
        values: 0+10x180 0+10x59
    alert_rule_test:
      - { alertname: EaacdFlagsJumped, eval_time: 3h, exp_alerts: [] }
      - alertname: EaacdFlagsJumped
        eval_time: 3h25m
        exp_alerts:
          - exp_labels: { model_name: jumps, severity: warning }
            exp_annotations:
              summary: More of jumps's sentences are flagged than in the past week.
              description: >-
                Look for a change in the prompt, the retrieval or the model. `eaacd audit` on a recent
                log shows whether more is made up.

  - name: one replica's checker fails for three minutes
    interval: 1m
    input_series:
      - series: eaacd_checker_failures_total{model_name="m", instance="sound"}
        values: 0+0x30
      - series: eaacd_checker_failures_total{model_name="m", instance="failing"}
        values: 0+0x10 1 2 3+0x17
    alert_rule_test:
      - { alertname: EaacdCheckerFailing, eval_time: 10m, exp_alerts: [] }
      - alertname: EaacdCheckerFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { model_name: m, instance: failing, severity: critical }
            exp_annotations:
              summary: Requests to failing fail because its checker is down or overloaded.
              description: The server's log says why a checker stopped. If none did, add replicas.
      - { alertname: EaacdCheckerFailing, eval_time: 25m, exp_alerts: [] }

  - name: one queue grows, and another drains between bursts
    interval: 1m
    input_series:
      - series: eaacd_checker_queue{model_name="m", instance="slow"}
        values: 0+50x10
      - series: eaacd_checker_queue{model_name="m", instance="bursty"}
        values: 0 900 400 0 900 400 0 900 400 0 900
    alert_rule_test:
      - { alertname: EaacdCheckerQueueGrowing, eval_time: 5m, exp_alerts: [] }
      - alertname: EaacdCheckerQueueGrowing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { model_name: m, instance: slow, severity: warning }
            exp_annotations:
              summary: The checker of slow is falling behind.
              description: Judged replies are late, and will fail once the queue is full. Add replicas.

  - name: the mean risk moves after three hours, but not on a steady model or a quiet one
    interval: 1m
    input_series:
      - series: eaacd_risk_count{model_name="drifting", method="plain"}
        values: 0+10x300
      - series: eaacd_risk_sum{model_name="drifting", method="plain"}
        values: 0+3x180 547+7x119
      - series: eaacd_risk_count{model_name="steady", method="plain"}
        values: 0+10x300
      - series: eaacd_risk_sum{model_name="steady", method="plain"}
        values: 0+3x180 543.5+3.5x119
      - series: eaacd_risk_count{model_name="quiet", method="plain"}
        values: 0+1x300
      - series: eaacd_risk_sum{model_name="quiet", method="plain"}
        values: 0+0x180 1+1x119
    alert_rule_test:
      - { alertname: EaacdRiskDrift, eval_time: 3h, exp_alerts: [] }
      - alertname: EaacdRiskDrift
        eval_time: 4h
        exp_alerts:
          - exp_labels: { model_name: drifting, method: plain, severity: warning }
            exp_annotations:
              summary: The mean risk of drifting has moved by 0.40.
              description: >-
                The traffic may no longer be like the questions that certified the threshold. Label a
                sample of it, and check with `eaacd eval --risk-model`.

  - name: one server's self-check failed
    interval: 1m
    input_series:
      - { series: 'eaacd_self_check_failed{model_name="sound"}', values: 0 0 }
      - { series: 'eaacd_self_check_failed{model_name="faulty"}', values: 1 1 }
    alert_rule_test:
      - alertname: EaacdSelfCheckFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: { model_name: faulty, severity: critical }
            exp_annotations:
              summary: faulty is served although its self-check failed.
              description: Answers may be wrong. The server's log names the check and what to try.
