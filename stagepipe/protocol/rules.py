"""What the front process knows about a model. Stages supply it as plain data."""

from typing import Literal

from msgspec import Struct

from stagepipe.protocol.caching import CacheRules
from stagepipe.protocol.request import Limits, Settings

Task = Literal["text-to-video", "image-to-video", "text-to-image", "image-to-image"]


class SizeRule(Struct, frozen=True, kw_only=True):
    """An upper bound on the bytes of one payload (of one chunk, for a stream), as a function of the job's shape."""

    fixed: int = 0
    per_pixel: float = 0
    per_pixel_and_frame: float = 0

    def bytes_for(self, pixels: int, frames: int) -> int:
        return self.fixed + int(pixels * (self.per_pixel + self.per_pixel_and_frame * frames))

    def largest(self, limits: Limits) -> int:
        return self.bytes_for(limits.max_pixels, limits.max_frames)


class ModelRules(Struct, frozen=True, kw_only=True):
    """`defaults` must give a size, a length, fps and steps. A sampling field with no default is not supported."""

    defaults: Settings
    checkpoint_defaults: Settings = Settings()
    tasks: tuple[Task, ...] = ("text-to-video", "text-to-image")
    side_multiple: int = 2
    max_side: int = 8192
    frame_multiple: int = 1
    """Lengths are `k * frame_multiple + 1`."""
    samplers: tuple[str, ...] = ()
    stochastic_samplers: tuple[str, ...] = ()
    """Those of `samplers` that have log-probabilities."""
    fixed_steps: int | None = None
    """The one step count that a distilled model was trained for."""
    experts: tuple[str, ...] = ()
    takes_lora: bool = False
    trajectory_step: SizeRule | None = None
    """The latents of one step, if the model can record its trajectory."""


class PoolFacts(Struct, frozen=True, kw_only=True):
    """What a worker learns about its pool from the model's config files."""

    rules: ModelRules | None
    output_size: SizeRule
    slot_bytes: int
    streams: bool
    can_pause: bool
    cache: CacheRules | None
    only_if: str | None
    """A request field. Jobs in which it is false skip the pool."""
    offers: dict[str, tuple[str, ...]]
    """Request fields that the pool honours, each with the values that it takes, if those are a closed set."""
    time_share: float
    weights: tuple[str, ...]
    """An identity for each component, so that regrouping the stages does not change the model."""
    commit: str | None
    """The hub commit that the revision named."""
