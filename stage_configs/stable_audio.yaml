# Stable Audio 3 text-to-audio. The step count follows the checkpoint: 8 if it is distilled, else 100.
model: stabilityai/stable-audio-3-medium
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: stable_audio.encoder
    devices: auto

  - name: denoiser
    uses: stable_audio.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: stable_audio.decoder
    devices: auto
