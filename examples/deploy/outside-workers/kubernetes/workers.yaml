# One Deployment for each stage. The grace period is timeouts.step_s, since draining waits for the step in hand.
# An update ends a pod before it starts the next, since the new one may need the old one's GPU.
# Each new pod downloads its stage's weights; give `models` a shared volume to avoid that.
apiVersion: apps/v1
kind: Deployment
metadata: {name: stagepipe-encoder}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: stagepipe, role: encoder}
  template:
    metadata:
      labels: {app: stagepipe, role: encoder}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: stagepipe
          args: [worker, "--connect=stagepipe-control:7000", --stage=encoder, --device=cuda, "--probe=0.0.0.0:8001"]
          env:
            - {name: STAGEPIPE_CLUSTER_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: cluster-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: stagepipe, key: hf-token, optional: true}}}
          livenessProbe:
            httpGet: {path: /liveness, port: 8001}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: 8001}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stagepipe-denoiser}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: stagepipe, role: denoiser}
  template:
    metadata:
      labels: {app: stagepipe, role: denoiser}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: stagepipe
          args: [worker, "--connect=stagepipe-control:7000", --stage=denoiser, --device=cuda, "--probe=0.0.0.0:8001"]
          env:
            - {name: STAGEPIPE_CLUSTER_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: cluster-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: stagepipe, key: hf-token, optional: true}}}
          livenessProbe:
            httpGet: {path: /liveness, port: 8001}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: 8001}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stagepipe-decoder}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: stagepipe, role: decoder}
  template:
    metadata:
      labels: {app: stagepipe, role: decoder}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: stagepipe
          args: [worker, "--connect=stagepipe-control:7000", --stage=decoder, --device=cuda, "--probe=0.0.0.0:8001"]
          env:
            - {name: STAGEPIPE_CLUSTER_KEY, valueFrom: {secretKeyRef: {name: stagepipe, key: cluster-key}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: stagepipe, key: hf-token, optional: true}}}
          livenessProbe:
            httpGet: {path: /liveness, port: 8001}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: 8001}
            timeoutSeconds: 10
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
