"""Drives the scheduler with real workers, sockets, time and storage. It imports no torch."""
