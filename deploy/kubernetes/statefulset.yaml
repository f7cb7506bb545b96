# The replicas share no state. A StatefulSet gives each a model cache of its own that survives
# restarts, on any storage class; a Deployment would need a ReadWriteMany volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: eaacd
spec:
  replicas: 2
  serviceName: eaacd
  podManagementPolicy: Parallel
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # A Service named vllm in this namespace would set VLLM_PORT to a URI, which vLLM refuses.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70 # more than preStop and --shutdown-timeout together
      securityContext:
        runAsNonRoot: true
        fsGroup: 2000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: eaacd }
      containers:
        - name: server
          image: eaacd-vllm
          args:
            - ibm-granite/granite-3.1-1b-a400m-instruct
            - --decoding=eaacd
            - --shutdown-timeout=45
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: eaacd, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: eaacd, key: hf-token, optional: true }
            - { name: EAACD_DECODING_CONFIG, value: /etc/eaacd-vllm/decoding.json }
          ports:
            - { name: http, containerPort: 8000 }
          resources: # of each, one core and 4Gi are for the checker's process
            requests: { cpu: "5", memory: 20Gi, nvidia.com/gpu: "1" }
            limits: { memory: 36Gi, nvidia.com/gpu: "1" }
          # /health answers once the checker has loaded. If the checker dies later, the server
          # starts another and goes on serving, so no probe fails for that.
          startupProbe: # an hour: the first start downloads both models and compiles the served one
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop: # keep serving until the Service has stopped sending requests here
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /home/vllm/.cache } # also for the checker's weights
            - { name: shm, mountPath: /dev/shm }
            - { name: eaacd-decoding, mountPath: /etc/eaacd-vllm, readOnly: true }
      volumes:
        - name: shm # vLLM's processes talk through shared memory
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
        - name: eaacd-decoding # from ../config
          configMap: { name: eaacd-decoding }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
