version: 1
source: Wan 2.1 1.3B, a short 480p clip on an H100, as reported in SGLang 0.5.23's CI baselines; not measured by us
defaults: {steps: 50}
stages:  # The weights are our own count, rounded down.
  - {name: encoder, weights_gb: 10.5, times: [{once_s: 0.35}]}
  - {name: denoiser, weights_gb: 2.6, times: [{step_s: 0.145}]}
  - {name: decoder, weights_gb: 0.1, times: [{once_s: 0.36}]}
preset: wan_t2v
