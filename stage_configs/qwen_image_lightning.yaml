# Qwen-Image in four steps with no guidance, with the Lightning adapter merged in.
# For eight steps, write 8steps in the file's name and set num_inference_steps to 8.
model: Qwen/Qwen-Image
numerics: fast  # or reference, which equals stock Diffusers bit for bit

lora:
  adapters:
    lightning:
      path: lightx2v/Qwen-Image-Lightning/Qwen-Image-Lightning-4steps-V2.0-bf16.safetensors
      defaults: {num_inference_steps: 4, true_cfg_scale: 1, flow_shift: 3}
      merge: true  # or false, and only the requests that name it get the adapter and its defaults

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
