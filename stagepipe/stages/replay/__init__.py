"""This package serves any Diffusers pipeline, by running the pipeline's own `__call__` in every pool.

A call into a model is computed by the pool that owns the model, and its result goes on a tape. In the other pools
that model has no weights, and the tape answers. So the result equals that of an unsplit run by construction.
"""
