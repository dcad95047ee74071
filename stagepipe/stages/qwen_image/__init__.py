"""This package serves Qwen-Image."""
