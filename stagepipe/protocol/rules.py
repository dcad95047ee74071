"""Defines what the front process knows about a model. Stages supply it as plain data."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from stagepipe.protocol.caching import CacheRules
from stagepipe.protocol.request import FORMATS, ArgumentValue, InputKind, Limits, Modality, ResolvedRequest, Settings

Task = Literal["text-to-video", "image-to-video", "video-to-video", "text-to-image", "image-to-image", "text-to-audio"]
Role = Literal["encoder", "denoiser", "decoder", "other"]


class SizeRule(Struct, frozen=True, kw_only=True):
    """Bounds the bytes of one payload, or of one chunk of a stream, by the job's shape."""

    fixed: int = 0
    per_pixel: float = 0
    per_pixel_and_frame: float = 0
    per_second: float = 0
    """Of sound: `audio_length`, or a video's duration at the request's fps."""
    is_generous: bool = False
    """Payloads are usually far smaller, so no job is refused by this rule alone."""

    def bytes_for(self, pixels: int, frames: int, seconds: float = 0) -> int:
        pictures = pixels * (self.per_pixel + self.per_pixel_and_frame * frames)
        return self.fixed + int(pictures + self.per_second * seconds)

    def bytes_of(self, job: ResolvedRequest) -> int:
        return self.bytes_for(job.width * job.height, job.num_frames, job.duration_s)

    def largest(self, limits: Limits) -> int:
        longest_s = max(limits.max_audio_length, limits.max_frames)  # A video may play at 1 fps.
        return self.bytes_for(limits.max_pixels, limits.max_frames, longest_s)


class Argument(Struct, frozen=True, omit_defaults=True):
    """Declares a model argument that is held to `choices`, or to a range that includes its ends.

    Its type is its default's.
    """

    default: ArgumentValue
    choices: tuple[ArgumentValue, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    is_json: bool = False
    """It takes any JSON value, such as a list, and stages get that as JSON text. Empty text means none."""
    is_capped: bool = False
    """Only the config may raise it, or change it if it is no number, because it could get a job past the limits."""


class InputMode(Struct, frozen=True, kw_only=True):
    """Declares one combination of input files that a model takes, such as an image with a mask."""

    needs: tuple[InputKind, ...] = ()
    may_have: tuple[InputKind, ...] = ()
    max_images: int = 1
    defaults: Settings = Settings()
    """They go over the model's own defaults. A sampling field that only this mode takes has its default here."""
    keeps_size: bool = False
    """A request with no size gets its input's. Otherwise it gets the default area, in its input's proportions."""

    def takes(self, kinds: Collection[InputKind]) -> bool:
        return set(self.needs) <= set(kinds) <= {*self.needs, *self.may_have}


class ModelRules(Struct, frozen=True, kw_only=True):
    """Gives a model's defaults, and the tasks and shapes that it can do.

    `defaults` must give steps, and what its tasks need: a size for images, also a length and fps for video, and
    `audio_length` for sound alone. A sampling field with no default is not supported, unless it is in `optional`.
    """

    defaults: Settings
    checkpoint_defaults: Settings = Settings()
    tasks: tuple[Task, ...] = ("text-to-video", "text-to-image")
    side_multiple: int = 2
    max_side: int = 8192
    frame_multiple: int = 1
    """Lengths are `k * frame_multiple + 1`."""
    min_frames: int = 1
    """Of a video."""
    samplers: tuple[str, ...] = ()
    stochastic_samplers: tuple[str, ...] = ()
    """Those of `samplers` that have log-probabilities."""
    fixed_steps: int | None = None
    """The one step count that a distilled model was trained for."""
    experts: tuple[str, ...] = ()
    takes_lora: bool = False
    trajectory_step: SizeRule | None = None
    """The latents of one step, if the model can record its trajectory."""
    guided_above: float | None = 1.0
    """A `guidance_scale` above this turns the negative prompt on. None where the scale is only an embedding.

    In a model that has `true_cfg_scale`, that field decides instead.
    """
    guided_below: float = 0.0
    """So does one below this."""
    max_audio_length: float | None = None
    makes_sound: bool = False
    """Its videos have a sound track."""
    arguments: dict[str, ArgumentValue | Argument] = {}
    """What a request may set in `extra_params`: by name, a default or an `Argument`, as in
    `{"tiled": False, "domain": Argument("arm", choices=("arm", "car")), "chunk": Argument(16, minimum=1, maximum=64)}`.
    Stages find them all in `ResolvedRequest.arguments`.
    """
    optional: tuple[str, ...] = ()
    """The sampling fields that the model takes although they have no default, such as `sigmas`."""
    modes: tuple[InputMode, ...] = ()
    """A job gets the first that takes its inputs. With none, `tasks` says whether it may or must have one image."""

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """What it makes, the default first."""
        return tuple(name for name in FORMATS if any(task.endswith(name) for task in self.tasks))


class StageFacts(Struct, frozen=True):
    """Holds what decides whether previews would go round a stage."""

    role: Role | None
    allows_previews: bool | None
    only_if: str | None


class PoolFacts(Struct, frozen=True, kw_only=True):
    """Holds what a worker learns about its pool from the model's config files."""

    rules: ModelRules | None
    output_size: SizeRule
    slot_bytes: int
    streams: bool
    can_checkpoint: bool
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
    arguments: dict[str, ArgumentValue | Argument] = {}
    """The request fields that its stages add."""
    stages: tuple[StageFacts, ...] = ()
