"""Capacity planning: the real scheduler on a virtual clock, and the workloads that it shares with `bench`."""
