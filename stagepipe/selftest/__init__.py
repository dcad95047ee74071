"""This package implements `stagepipe selftest`, which checks that this host runs a pipeline correctly."""
