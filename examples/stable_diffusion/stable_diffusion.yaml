# The stages are in stable_diffusion.py, beside this file.
model: stable-diffusion-v1-5/stable-diffusion-v1-5
stages:
  - {name: text, uses: "stable_diffusion:Encoder"}
  - {name: unet, uses: "stable_diffusion:Denoiser"}
  - {name: vae, uses: "stable_diffusion:Decoder"}
