# Wan 2.2 image-to-video in four steps with no guidance, with the Lightning adapters merged into both experts.
# Every request needs a reference image.
model: Wan-AI/Wan2.2-I2V-A14B-Diffusers
numerics: fast  # or reference, which equals stock Diffusers bit for bit

lora:
  adapters:
    lightning:
      path:
        high_noise: lightx2v/Wan2.2-Lightning/Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1/high_noise_model.safetensors
        low_noise: lightx2v/Wan2.2-Lightning/Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1/low_noise_model.safetensors
      defaults: {num_inference_steps: 4, guidance_scale: 1, sampler: euler_linear, flow_shift: 5}
      merge: true  # or false, and only the requests that name it get the adapter and its defaults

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
