# Replicas that share a bucket, behind a router that knows what each of them holds. See docs/fleet.md.
# It needs two Secrets: kvlift-bucket, with the AWS variables, and kvlift-key.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replica
spec:
  # The router's arguments name each of them.
  replicas: 2
  serviceName: replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: replica}
  template:
    metadata:
      labels: {app: replica}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: vllm
          image: kvlift-vllm:0.1.0
          command: [kvlift, run, --, vllm, serve, Qwen/Qwen3-8B]
          args:
            - --block-size=64
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}
          env:
            - {name: KVLIFT_HOST_SIZE, value: 64GB}
            - {name: KVLIFT_OBJECT_URL, value: "s3://my-bucket/kv"}
            - {name: KVLIFT_OBJECT_SIZE, value: 4TB}
            - {name: KVLIFT_ENCRYPTION_KEY_FILE, value: /etc/kvlift/key}
          envFrom:
            - secretRef: {name: kvlift-bucket}
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
            - {name: replay, containerPort: 5558}
          resources:
            # host_size, and the engine's own.
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: key, mountPath: /etc/kvlift, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: kvlift-key, defaultMode: 0400}
---
apiVersion: v1
kind: Service
metadata:
  name: replicas
spec:
  clusterIP: None
  selector: {app: replica}
  ports:
    - {name: http, port: 8000}
---
# KV events hold the prompts' tokens, and anybody who reaches their ports can read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: replicas
spec:
  podSelector:
    matchLabels: {app: replica}
  ingress:
    - ports: [{port: http}]
    - ports: [{port: events}, {port: replay}]
      from:
        - podSelector:
            matchLabels: {app: router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: router
          image: kvlift-router:0.1.0
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=kv_aware
            - --kv-event-model=Qwen/Qwen3-8B
            - --kv-event-block-size=64
            - --kv-event-source=http://replica-0.replicas:8000=tcp://replica-0.replicas:5557
            - --kv-event-source=http://replica-1.replicas:8000=tcp://replica-1.replicas:5557
            - --kv-event-replay-source=http://replica-0.replicas:8000=tcp://replica-0.replicas:5558
            - --kv-event-replay-source=http://replica-1.replicas:8000=tcp://replica-1.replicas:5558
            - --worker-urls
            - http://replica-0.replicas:8000
            - http://replica-1.replicas:8000
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000}
