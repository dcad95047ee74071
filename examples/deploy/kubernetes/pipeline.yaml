model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
public_url: https://video.example.com

store:
  database: postgresql://stagepipe@postgres.example.com/stagepipe
  files: s3://videos/stagepipe

timeouts:
  shutdown_grace_s: 300 # For blocking requests and downloads. Stored jobs move to the other server at once.

stages:
  - {name: encoder, uses: wan.encoder}
  - {name: denoiser, uses: wan.denoiser}
  - {name: decoder, uses: wan.decoder}
