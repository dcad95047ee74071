# wan_t2v with a fourth pool, which raises the frame rate of requests that set enable_frame_interpolation.
# Other requests skip it.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

stages:
  - name: encoder
    uses: wan.encoder

  - name: denoiser
    uses: wan.denoiser

  - name: decoder
    uses: wan.decoder

  - name: interpolator
    uses: video.interpolator
    devices: cpu
    threads: 1
    options:
      interpolators:  # frame_interpolation_model_path picks one; the first is the default
        motion: {mi_mode: mci}
        blend: {mi_mode: blend}
