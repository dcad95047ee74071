"""This package serves Z-Image and Z-Image-Turbo."""
