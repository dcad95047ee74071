"""What the front process knows about a model. Stages supply it as plain data."""

from msgspec import Struct

from stagepipe.protocol.request import Limits, Settings


class ModelRules(Struct, frozen=True, kw_only=True):
    """`defaults` must give a size, a length, fps and steps. A sampling field with no default is not supported."""

    defaults: Settings
    checkpoint_defaults: Settings = Settings()
    tasks: tuple[str, ...] = ("text-to-video",)
    side_multiple: int = 2
    max_side: int = 8192
    frame_multiple: int = 1
    """Lengths are `k * frame_multiple + 1`."""


class SizeRule(Struct, frozen=True, kw_only=True):
    """An upper bound on the bytes of one payload (of one chunk, for a stream), as a function of the job's shape."""

    fixed: int = 0
    per_pixel: float = 0
    per_pixel_and_frame: float = 0

    def bytes_for(self, pixels: int, frames: int) -> int:
        return self.fixed + int(pixels * (self.per_pixel + self.per_pixel_and_frame * frames))

    def largest(self, limits: Limits) -> int:
        return self.bytes_for(limits.max_pixels, limits.max_frames)


class PoolFacts(Struct, frozen=True, kw_only=True):
    """What a worker learns about its pool from the model's config files."""

    rules: ModelRules | None
    output_size: SizeRule
    slot_bytes: int
    streams: bool
    time_share: float
    weights: tuple[str, ...]
    """An identity for each stage that has weights."""
    commit: str | None
    """The hub commit that the revision named."""
