# The packaged 7 MB model, which draws "a red circle moving left" and the like. No GPU, no download.
model: demo

stages:
  - name: encoder
    uses: wan.encoder
    devices: cpu
    threads: 1

  - name: denoiser
    uses: wan.denoiser
    devices: cpu
    threads: 1

  - name: decoder
    uses: wan.decoder
    devices: cpu
    threads: 1
