"""OmniPayload, and the one codec that serves hand-offs and checkpoints."""
