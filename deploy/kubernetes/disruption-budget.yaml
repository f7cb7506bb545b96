apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: eaacd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: eaacd }
