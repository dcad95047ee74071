version: 1
source: FastWan 2.2 5B, a short clip on an H100, as reported in SGLang 0.5.23's CI baselines; not measured by us
defaults: {steps: 3}
stages:  # The weights are our own count, rounded down.
  - {name: encoder, weights_gb: 11.1, times: [{once_s: 0.33}]}
  - {name: denoiser, weights_gb: 9.3, times: [{step_s: 0.113}]}
  - {name: decoder, weights_gb: 1.0, times: [{once_s: 2.17}]}
preset: fastwan
config: {model: FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers}
