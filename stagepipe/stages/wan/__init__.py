"""Wan text-to-video, on Diffusers' modules."""
