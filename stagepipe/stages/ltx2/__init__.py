"""LTX-2: text to video with sound."""
