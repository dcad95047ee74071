served_name: outside
aliases: [other-name]
limits: {max_queued_jobs: 50, max_steps: 20}
scheduling: {order: fifo}
recovery: {checkpoint_interval_s: 0}
retention: {max_age_s: 1e9}
stages:
  - {name: denoiser, uses: "family:Denoiser", devices: cpu, threads: 1, options: {stride: 5}, input: {credits: 1}}
  - {name: decoder, uses: "family:Decoder", devices: cpu, threads: 1, input: {connector: shm}}
