# A store on each GPU node, and an engine that uses its node's. See docs/deploy.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvlift
spec:
  selector:
    matchLabels: {app: kvlift}
  template:
    metadata:
      labels: {app: kvlift}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9425"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # On SIGTERM the store finishes its writes.
      terminationGracePeriodSeconds: 120
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath for root, and fsGroup doesn't apply to one.
        - name: own-folders
          image: kvlift-store:0.1.0
          command: [chown, "10001:10001", /run/kvlift, /var/cache/kvlift]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlift}
            - {name: disk, mountPath: /var/cache/kvlift}
      containers:
        - name: store
          image: kvlift-store:0.1.0
          args: [serve, --store, /run/kvlift/store.sock, --group, "10001", --http, "0.0.0.0:9425"]
          env:
            - {name: KVLIFT_HOST_SIZE, value: 64GB}
            - {name: KVLIFT_DISK_PATH, value: /var/cache/kvlift}
            - {name: KVLIFT_DISK_SIZE, value: 500GB}
          ports:
            - {name: http, containerPort: 9425}
          resources:
            requests: {cpu: "2", memory: 68Gi}
            limits: {memory: 68Gi}
          # It reads the disk's index before it answers.
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          # A restart costs all that is only in RAM, so it takes a minute of silence.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # With SYS_NICE, the default seccomp profile lets it place its memory on NUMA nodes.
            capabilities: {drop: [ALL], add: [SYS_NICE]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlift}
            - {name: disk, mountPath: /var/cache/kvlift}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          hostPath: {path: /run/kvlift, type: DirectoryOrCreate}
        - name: disk
          hostPath: {path: /mnt/nvme/kvlift, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      # Or a service named vllm would set VLLM_PORT.
      enableServiceLinks: false
      securityContext:
        supplementalGroups: [10001]
      containers:
        - name: vllm
          image: kvlift-vllm:0.1.0
          command: [kvlift, run, --, vllm, serve, Qwen/Qwen3-8B]
          env:
            - {name: KVLIFT_STORE, value: /run/kvlift/store.sock}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # A page of the store counts against whoever touches it first, so this is host_size above the engine's own.
            requests: {memory: 32Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            # The folder, since the socket is a new file after each restart of the store.
            - {name: socket, mountPath: /run/kvlift, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/kvlift, type: DirectoryOrCreate}
