"""The Wan family, on Diffusers' modules."""
