"""Implements `stagepipe batch`, which makes every row of a prompt list once."""
