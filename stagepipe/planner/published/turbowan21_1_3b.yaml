version: 1
source: TurboWan 2.1 1.3B, a short clip on an H100, as reported in SGLang 0.5.23's CI baselines; not measured by us
defaults: {steps: 4}
stages:
  - {name: encoder, times: [{once_s: 0.37}]}
  - {name: denoiser, times: [{step_s: 0.073}]}
  - {name: decoder, times: [{once_s: 0.26}]}
# No preset serves this model.
