# Qwen-Image text-to-image. Its guidance is `true_cfg_scale`.
model: Qwen/Qwen-Image
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_pixels: 4194304  # 2048x2048

stages:
  - name: encoder
    uses: qwen_image.encoder
    devices: auto

  - name: denoiser
    uses: qwen_image.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]

  - name: decoder
    uses: qwen_image.decoder
    devices: auto
