"""This package serves FLUX.1, dev and schnell."""
