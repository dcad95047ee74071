"""This package defines OmniPayload, and the one codec that serves hand-offs and checkpoints."""
