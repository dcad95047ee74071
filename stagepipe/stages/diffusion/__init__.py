"""This package holds what every diffusion family shares.

A family's own folder holds only its shapes and its calls to the models.
"""
