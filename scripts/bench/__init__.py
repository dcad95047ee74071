"""The benchmarks. Run them with `python -m scripts.bench`."""
