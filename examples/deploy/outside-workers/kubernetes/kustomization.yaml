# Set the image below, then:
#   kubectl create secret generic stagepipe --from-literal=cluster-key=$(openssl rand -hex 32) \
#     --from-literal=api-key=$(openssl rand -hex 16) --from-literal=admin-key=$(openssl rand -hex 16)
#   kubectl apply -k .
# For a gated or private model, give the secret --from-literal=hf-token=$HF_TOKEN as well.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [front.yaml, workers.yaml, scaling.yaml]
images:
  - {name: stagepipe, newName: registry.example.com/stagepipe, newTag: "0.1.0"}
configMapGenerator:
  - {name: stagepipe-config, files: [pipeline.yaml]}
