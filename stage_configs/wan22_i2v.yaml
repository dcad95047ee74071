# Wan 2.2 image-to-video, with both experts in one worker. Every request needs a reference image.
model: Wan-AI/Wan2.2-I2V-A14B-Diffusers
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: wan.encoder
    devices: auto

  - name: denoiser
    uses: wan.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: wan.decoder
    devices: auto
