"""This package serves the Wan family, on Diffusers' modules."""
