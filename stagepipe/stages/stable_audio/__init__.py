"""Stable Audio 3: text to sound."""
