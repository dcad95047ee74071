"""Reads a stage config and compiles it, once, into a checked plan."""
