"""Plain data that crosses a boundary: requests, job records, events and control messages."""
