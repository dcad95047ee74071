"""This package serves LTX-2, which makes video with sound from text."""
