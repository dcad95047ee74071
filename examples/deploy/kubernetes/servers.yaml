apiVersion: apps/v1
kind: Deployment
metadata: {name: stagepipe}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # The new pod may need the old one's GPU.
  selector:
    matchLabels: {app: stagepipe}
  template:
    metadata:
      labels: {app: stagepipe}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 340 # Above preStop, timeouts.shutdown_grace_s and twice shutdown_checkpoint_s.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: stagepipe}
      containers:
        - name: server
          image: stagepipe
          args: [launch, /config/pipeline.yaml, --host=0.0.0.0, --state-dir=/state, --log-format=json]
          envFrom:
            - secretRef: {name: stagepipe}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop: # The Service stops sending requests here first. SIGTERM then drains the server.
              exec: {command: [sleep, "5"]}
          startupProbe:
            httpGet: {path: /liveness, port: http}
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "8", memory: 48Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: models, mountPath: /models}
            - {name: config, mountPath: /config}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: models, emptyDir: {}} # Each new pod downloads the weights; a shared volume avoids that.
        - {name: config, configMap: {name: stagepipe-config}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: stagepipe}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: stagepipe}
---
apiVersion: v1
kind: Service
metadata:
  name: stagepipe
  labels: {app: stagepipe}
spec:
  selector: {app: stagepipe}
  ports:
    - {name: http, port: 8000, targetPort: http}
