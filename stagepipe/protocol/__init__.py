"""This package holds plain data that crosses a boundary: requests, job records, events and control messages."""
