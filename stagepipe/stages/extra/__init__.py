"""This package holds the built-in stages that belong to no diffusion family."""
