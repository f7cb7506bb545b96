# For Kubernetes; Compose mounts this whole folder. The ConfigMap's name ends in a hash of its
# files, so applying a change restarts the pods, one at a time.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

configMapGenerator:
  - name: eaacd-decoding
    files: # add each fitted file that decoding.json names; 1 MiB in all
      - decoding.json
