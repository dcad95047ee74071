# Wan 2.2 with a pool for each expert, so that a GPU holds only one. It serves the image-to-video checkpoint too.
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: wan.encoder
    devices: auto

  - name: high_noise
    uses: wan.denoiser
    options: {expert: high_noise}
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]
    input: {connector: auto, credits: 2}

  - name: low_noise
    uses: wan.denoiser
    options: {expert: low_noise}
    replicas: 1
    devices: auto
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: wan.decoder
    devices: auto
