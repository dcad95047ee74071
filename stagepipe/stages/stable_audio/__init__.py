"""This package serves Stable Audio 3, which makes sound from text."""
