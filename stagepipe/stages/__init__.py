"""This package holds the stage interface and the built-in stages, and is the only place that knows a model."""
