"""Trains the demo model from random weights."""
