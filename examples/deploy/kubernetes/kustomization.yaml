# Two servers that share a PostgreSQL database and an S3 bucket. Name those in pipeline.yaml and the image below, then:
#   kubectl create secret generic stagepipe --from-literal=STAGEPIPE_API_KEY=$(openssl rand -hex 16) \
#     --from-literal=STAGEPIPE_ADMIN_KEY=$(openssl rand -hex 16) --from-literal=PGPASSWORD=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... --from-literal=AWS_DEFAULT_REGION=...
#   kubectl apply -k .
# For a gated or private model, give the secret HF_TOKEN as well. A change to the image or the config rolls both out.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml]
images:
  - {name: stagepipe, newName: registry.example.com/stagepipe, newTag: "0.1.0"}
configMapGenerator:
  - {name: stagepipe-config, files: [pipeline.yaml]}
