"""This package applies adapters (LoRA, DoRA and LoKr) for any model.

A family gives a `Layout`, and a stage keeps an `Adapters`.
"""

from stagepipe.stages.lora.adapters import AdapterCache, Adapters
from stagepipe.stages.lora.keys import TEXT_ENCODER, Layout
from stagepipe.stages.lora.updates import Adapter, ScaledAdapter, applied

__all__ = ["TEXT_ENCODER", "Adapter", "AdapterCache", "Adapters", "Layout", "ScaledAdapter", "applied"]
