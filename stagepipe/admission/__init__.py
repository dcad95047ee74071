"""Admission turns a request into the values that its job will use, or refuses it."""
