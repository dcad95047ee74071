"""This package owns what the front process keeps on disk: job records and job files."""
