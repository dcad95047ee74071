# The synthetic pipeline with a decoder that streams, and a last pool that only some jobs need.
model: synthetic

stages:
  - {name: encoder, uses: "tests.support.stages:SyntheticEncoder", devices: cpu, threads: 1}
  - {name: denoiser, uses: "tests.support.stages:SyntheticDenoiser", devices: cpu, threads: 1}
  - {name: decoder, uses: "tests.support.stages:StreamingDecoder", devices: cpu, threads: 1}
  - {name: interpolator, uses: "tests.support.stages:Interpolator", devices: cpu, threads: 1}
