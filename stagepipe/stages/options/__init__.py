"""This package holds the speed and memory options that act on a model, whichever family it is from."""
