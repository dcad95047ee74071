# Wan 2.2 text-to-video, with four GPUs working on each job. With a fifth, the encoder and the decoder take that one.
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
numerics: fast

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: wan.encoder
    devices: auto

  - name: denoiser
    uses: wan.denoiser
    replicas: 1
    parallel: {guidance: 2, ulysses: 2}  # a pair of cards for each guidance branch
    devices: auto  # or each replica's first card: [cuda:0, cuda:4]
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: wan.decoder
    devices: auto
