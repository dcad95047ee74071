"""This package makes one replica of several processes.

The worker is rank 0, and the only one that the front process knows.
"""
