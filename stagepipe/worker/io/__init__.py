"""This package reads a task's inputs and writes its checkpoints, cache entries and output file."""
