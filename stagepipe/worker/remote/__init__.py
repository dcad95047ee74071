"""This package runs a worker that reaches the front process over the network."""
