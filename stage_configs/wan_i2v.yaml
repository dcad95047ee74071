# Wan 2.1 image-to-video. Every request needs a reference image, which the encoder pool encodes.
model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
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
