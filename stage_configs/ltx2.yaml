# LTX-2 text-to-video with sound. For Lightricks/LTX-2 (2.0), add
# defaults: {extra_params: {stg_block: 29, use_cross_timestep: false}}
model: diffusers/LTX-2.3-Diffusers
numerics: fast  # or reference, which equals stock Diffusers bit for bit

limits:
  max_queued_jobs: 1000

stages:
  - name: encoder
    uses: ltx2.encoder
    devices: auto

  - name: denoiser
    uses: ltx2.denoiser
    replicas: 1
    devices: auto  # or one entry per replica: [cuda:0, cuda:1]
    input: {connector: auto, credits: 2}

  - name: decoder
    uses: ltx2.decoder
    devices: auto
