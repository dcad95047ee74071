version: 1
source: Wan 2.1 14B text-to-video on an H100, as reported in LightX2V's article on disaggregation; not measured by us
defaults: {steps: 50}
stages:
  - {name: encoder, memory_gb: 11, times: [{once_s: 0.89}]}
  - {name: denoiser, memory_gb: 28, times: [{step_s: 5.06}]}
  - {name: decoder, times: [{once_s: 2.38}]}
# The article gives no memory for the decoder. The other two add up to its 39 GB for the monolith.
preset: wan_t2v
config: {model: Wan-AI/Wan2.1-T2V-14B-Diffusers}
