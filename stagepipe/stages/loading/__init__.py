"""Reads weights as people have them: single files, other tools' key names, fp8 and GGUF."""
