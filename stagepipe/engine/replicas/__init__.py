"""This package starts, admits, drains and replaces workers, wherever they run."""
