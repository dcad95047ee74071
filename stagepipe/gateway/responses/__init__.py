"""This package turns jobs, files and errors into HTTP responses."""
