# Wan 2.1 text-to-video. Steps, guidance and shift are those that the model's authors recommend,
# unless you set them under `defaults`.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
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
