# The demo model in one process, then a pool with this package's two stages. Install the package first.
model: demo

stages:
  - name: model
    uses: [wan.encoder, wan.denoiser, wan.decoder]
    devices: cpu
    threads: 1

  - name: watermark
    uses: [watermark.lettering, watermark.stamp]
    devices: cpu
    threads: 1
    options: {text: demo, opacity: 0.8}
