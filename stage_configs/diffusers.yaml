# Any Diffusers pipeline: pass --model with its hub id or folder, or just run `stagepipe launch MODEL`.
# To use another class for the same weights, set `pipeline`, as in `pipeline: WanVideoToVideoPipeline`.
model: stabilityai/stable-diffusion-xl-base-1.0

limits:
  max_pixels: 4194304  # 2048x2048

stages:
  - name: encoder
    uses: diffusers.encoder
    devices: auto

  - name: denoiser
    uses: diffusers.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]

  - name: decoder
    uses: diffusers.decoder
    devices: auto
