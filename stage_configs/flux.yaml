# FLUX.1 text-to-image. For dev, pass --model black-forest-labs/FLUX.1-dev: steps and guidance follow
# the checkpoint. If the hub asks you to accept a licence, do so and set HF_TOKEN.
model: black-forest-labs/FLUX.1-schnell
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_pixels: 4194304  # 2048x2048

stages:
  - name: encoder
    uses: flux.encoder
    devices: auto

  - name: denoiser
    uses: flux.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]

  - name: decoder
    uses: flux.decoder
    devices: auto
