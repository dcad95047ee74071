# Cosmos 3 as a policy: a picture and a task in, actions and the expected video out. NVIDIA's guardrail is not run.
# Name your robot with defaults: {extra_params: {domain_name: droid_lerobot}}, or in each request.
model: nvidia/Cosmos3-Nano
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: cosmos.encoder
    devices: auto

  - name: denoiser
    uses: cosmos.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: cosmos.decoder
    devices: auto
