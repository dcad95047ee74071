# Every pool is left to the Deployments in workers.yaml.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

stages:
  - {name: encoder, uses: wan.encoder, replicas: 0, threads: 4}
  - {name: denoiser, uses: wan.denoiser, replicas: 0, threads: 4}
  - {name: decoder, uses: wan.decoder, replicas: 0, threads: 4}
