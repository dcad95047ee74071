"""This package holds the control sockets, and the connectors that carry tensors from worker to worker."""
