"""This package is the worker process, which loads one pool's stages and runs the tasks that it is given."""

import os

# The config numbers cards as nvidia-smi does, while CUDA would put the fastest first. CUDA reads this once, when it
# starts. Every process that computes imports this package before that: workers, their ranks and inline runs.
os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
