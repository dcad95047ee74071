"""The stage interface and the built-in stages: the only place that knows a model."""
