"""The control plane carries small msgspec messages between the front process and its workers, over ZeroMQ."""
