"""This package takes jobs from callers and follows each one to its stored end."""
