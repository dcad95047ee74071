version: 1
source: Wan 2.1 14B image-to-video at 480p on an H100, as reported in LightX2V's article on disaggregation; not measured by us
defaults: {steps: 40}
stages:  # The weights are our own count, rounded down.
  - {name: encoder, weights_gb: 13.1, times: [{once_s: 3.17}]}
  - {name: denoiser, weights_gb: 30.5, times: [{step_s: 5.19}]}
  - {name: decoder, weights_gb: 0.1, times: [{once_s: 2.22}]}
preset: wan_i2v
