"""This package computes the VAEs of Wan 2.1, Wan 2.2 and Qwen-Image with far less memory traffic than stock.

It reads the weights of a loaded Diffusers VAE, and keeps its mathematics.
"""

from stagepipe.stages.lean_vae.decoder import decode_by_frame
from stagepipe.stages.lean_vae.encoder import encode
from stagepipe.stages.lean_vae.internals import install
from stagepipe.stages.lean_vae.tiles import Tiles, decode_in_tiles

__all__ = ["Tiles", "decode_by_frame", "decode_in_tiles", "encode", "install"]
