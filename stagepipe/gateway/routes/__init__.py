"""This package holds the HTTP handlers, one module for each group of routes."""
