# Z-Image-Turbo text-to-image.
model: Tongyi-MAI/Z-Image-Turbo
numerics: fast  # or reference, which equals stock Diffusers bit for bit

# Turbo's settings, repeated here for its fine-tunes. For the full Z-Image, remove them: it takes 50 steps at 5.
defaults:
  num_inference_steps: 8
  guidance_scale: 0

limits:
  max_pixels: 4194304  # 2048x2048

stages:
  - name: encoder
    uses: z_image.encoder
    devices: auto

  - name: denoiser
    uses: z_image.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]

  - name: decoder
    uses: z_image.decoder
    devices: auto
