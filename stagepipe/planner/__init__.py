"""This package plans capacity: it runs the real scheduler on a virtual clock, with the workloads of `bench`."""
