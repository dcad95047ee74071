"""This package turns an HTTP body into a checked generation request."""
