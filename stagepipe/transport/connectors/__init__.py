"""Connectors move tensors from one worker to the next. `protocol/connectors.py` says what each can do."""
