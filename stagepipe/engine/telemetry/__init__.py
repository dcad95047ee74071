"""This package turns one snapshot of the engine into status, health, the card, metrics and the profile."""
