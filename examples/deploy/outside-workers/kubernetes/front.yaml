apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: stagepipe-state}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi} # retention.max_bytes is 20 GiB, and unfinished jobs need room too.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stagepipe-front}
spec:
  replicas: 1
  strategy: {type: Recreate} # One process owns the state folder.
  selector:
    matchLabels: {app: stagepipe, role: front}
  template:
    metadata:
      labels: {app: stagepipe, role: front}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40 # Above timeouts.shutdown_grace_s plus shutdown_checkpoint_s.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: front
          image: stagepipe
          args: [launch, /config/pipeline.yaml, --host=0.0.0.0, "--listen=0.0.0.0:7000", --state-dir=/state]
          env:
            - {name: STAGEPIPE_CLUSTER_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: cluster-key}}}
            - {name: STAGEPIPE_API_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: api-key}}}
            - {name: STAGEPIPE_ADMIN_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: admin-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: stagepipe, key: hf-token, optional: true}}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 7000}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: config, mountPath: /config}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: stagepipe-state}}
        - {name: config, configMap: {name: stagepipe-config}}
---
apiVersion: v1
kind: Service
metadata:
  name: stagepipe
  labels: {app: stagepipe, role: api} # A ServiceMonitor finds a Service by its labels.
spec:
  selector: {app: stagepipe, role: front}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: stagepipe-control
  labels: {app: stagepipe, role: control}
spec:
  # The front process is ready only once workers have joined, so they must reach it before then.
  publishNotReadyAddresses: true
  selector: {app: stagepipe, role: front}
  ports:
    - {name: control, port: 7000, targetPort: control}
