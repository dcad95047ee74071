# Needs KEDA, and a Prometheus that scrapes the front process's /metrics with the API key.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: stagepipe-denoiser}
spec:
  scaleTargetRef: {name: stagepipe-denoiser}
  minReplicaCount: 1 # The front process needs a worker in every pool to start.
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        # The predicted work in the pool and upstream of it. One replica for every five minutes of that.
        query: sum(stagepipe_backlog_seconds{stage="denoiser"})
        threshold: "300"
