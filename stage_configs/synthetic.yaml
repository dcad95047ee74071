# Three pools and no model, for rehearsing a deployment and measuring the machinery.
# Each step sleeps for step_ms; each hand-off carries output_bytes.
model: synthetic

stages:
  - name: encoder
    uses: synthetic.encoder
    devices: cpu
    threads: 1
    options: {step_ms: 0, output_bytes: 1024}

  - name: denoiser
    uses: synthetic.denoiser
    devices: cpu
    threads: 1
    options: {step_ms: 0, output_bytes: 1024}

  - name: decoder
    uses: synthetic.decoder
    devices: cpu
    threads: 1
    options: {step_ms: 0, output_bytes: 1024}
