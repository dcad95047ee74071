# The demo model chained in one process, followed by a pool for the stage in greyscale.py.
model: demo

stages:
  - name: model
    uses: [wan.encoder, wan.denoiser, wan.decoder]
    devices: cpu
    threads: 1

  - name: greyscale
    uses: greyscale:Greyscale
    devices: cpu
    options: {strength: 1.0}
