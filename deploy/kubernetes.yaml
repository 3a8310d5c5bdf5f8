# kubectl create secret generic ledgerserve \
#   --from-literal=api-key=$(openssl rand -hex 32) --from-literal=admin-api-key=$(openssl rand -hex 32)
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ledgerserve
spec:
  replicas: 2
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: ledgerserve}
  template:
    metadata:
      labels:
        app: ledgerserve
        llm-d.ai/engine-type: sglang  # The Gateway API's endpoint picker then reads SGLang's metrics.
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      terminationGracePeriodSeconds: 150  # --drain-delay, --drain-timeout, and time to exit.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: ledgerserve:cpu  # For GPUs: ledgerserve:cuda, and nvidia.com/gpu among the limits.
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --drain-delay=15
            - --drain-timeout=120
            - --uvicorn-access-log-exclude-prefixes
            - /health
            - /ready
            - /metrics
          env:
            - name: LEDGERSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: ledgerserve, key: api-key}
            - name: LEDGERSERVE_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: ledgerserve, key: admin-api-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          # The port opens once the model is loaded. This allows 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          # It must fail within --drain-delay.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 4
            timeoutSeconds: 3
            failureThreshold: 2
          # It bypasses the queue, so a busy server passes. Its failures must outlast a drain.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}  # Weights and compiled kernels. A claim here saves the download.
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # NCCL needs more than a container's 64 MiB.
---
apiVersion: v1
kind: Service
metadata:
  name: ledgerserve
spec:
  selector: {app: ledgerserve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ledgerserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ledgerserve}
