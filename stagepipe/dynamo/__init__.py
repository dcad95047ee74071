"""This package serves a pipeline as a worker of NVIDIA Dynamo. It needs the `dynamo` extra."""
