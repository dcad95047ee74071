"""`stagepipe selftest`: checks that this host runs a pipeline correctly."""
