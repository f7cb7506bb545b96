apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../config
  - statefulset.yaml
  - service.yaml
  - disruption-budget.yaml

labels:
  - pairs:
      app.kubernetes.io/name: eaacd
    includeSelectors: true

images:
  - name: eaacd-vllm
    newName: registry.example.com/eaacd-vllm # where you pushed the image
    newTag: 0.2.0
