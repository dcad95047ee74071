# wan_t2v with a language model in front, which rewrites the prompts of requests that set enhance_prompt.
# Other requests skip it.
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

stages:
  - name: rewriter
    uses: text.rewriter
    options:
      model: Qwen/Qwen3-4B-Instruct-2507  # a hub id or a folder; this one takes 8 GB in bfloat16
      max_tokens: 256

  - name: encoder
    uses: wan.encoder

  - name: denoiser
    uses: wan.denoiser

  - name: decoder
    uses: wan.decoder
