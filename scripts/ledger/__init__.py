"""Counts the work of each preset at its real shapes, and predicts its time on a GPU from the counts."""
