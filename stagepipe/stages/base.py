"""Defines what a stage is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from msgspec import Struct
from PIL import Image

from stagepipe.media import uploads
from stagepipe.media.clips import ClipReader
from stagepipe.media.input_files import is_clip
from stagepipe.payload.trajectory import Trajectory
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.caching import CacheRules
from stagepipe.protocol.inputs import images_among
from stagepipe.protocol.memory import Measure
from stagepipe.protocol.request import ArgumentValue, LoraFile, ResolvedRequest
from stagepipe.protocol.rules import Argument, ModelRules, Role, SizeRule
from stagepipe.protocol.to_worker import DtypeName, Numerics
from stagepipe.stages.model_files import ModelFiles
from stagepipe.stages.ranks import Ranks

T = TypeVar("T")


class NoOptions(Struct, frozen=True):
    """Stands for the options of a stage that has none."""


@dataclass(frozen=True)
class StageContext:
    """Gives a stage its model, its device and its settings."""

    model: ModelFiles
    device: torch.device
    dtype: DtypeName
    numerics: Numerics
    options: Any
    """An instance of the stage's `Options`."""
    published: dict[str, Any] = field(default_factory=dict)
    """What any stage of the pipeline has returned from `publish` so far. The runtime fills it."""
    max_batch: int = 1
    """The most jobs that `batch` will be given."""
    search_folders: tuple[Path, ...] = ()
    """Where a relative path in `options` is looked for: beside the config, then where the command was run."""
    ranks: Ranks = field(default_factory=Ranks)
    adapters: tuple[LoraFile, ...] = ()
    """Every adapter that the config lists."""
    merged_adapters: tuple[LoraFile, ...] = ()
    """Those that belong in the weights."""
    uses: str = ""
    """The name by which the config asks for the stage."""

    @property
    def is_counting(self) -> bool:
        """The stage was built only for `trace`."""
        return self.device.type == "meta"


@dataclass
class Job:
    """Gives one stage's view of the job in hand."""

    id: str
    request: ResolvedRequest
    warnings: list[str] = field(default_factory=list)
    low_memory: bool = False
    """Earlier tries ran out of memory: use less if you can, and add a warning if that changes the result."""
    warm_up: bool = False
    scratch: dict[str, Any] = field(default_factory=dict)
    """For what can be recomputed. It lasts across steps and chunks, and is never saved."""
    chunks_made: int = 0
    """Counted by the runtime."""
    inputs: dict[str, Path] = field(default_factory=dict)
    """The files that came with the request, by the name of their field, or `image_2` and so on. A warm-up has none."""
    trajectory: Trajectory | None = None
    """Set if the request asks for any part of its trajectory."""
    cache: "Callable[[Job, str, Callable[[], Any]], Any] | None" = None
    """Set by the runtime, for `cached`."""
    revised_prompt: str | None = None
    """Set by the runtime once a stage has made one."""

    @property
    def image_file(self) -> Path | None:
        return self.inputs.get("image")

    def warn(self, text: str) -> None:
        """Adds a warning, unless the job has it already."""
        if text not in self.warnings:
            self.warnings.append(text)

    def cached(self, name: str, make: Callable[[], T]) -> T:
        """The payload value that `cache_rules` lists under this name: an earlier job's on any replica, or made now."""
        value: T = self.cache(self, name, make) if self.cache else make()
        return value

    def reference_image(self) -> Image.Image | None:
        """Upright RGB, cropped around its centre to the job's aspect ratio, but not resized."""
        if not self.request.has_image:
            return None
        if self.image_file is None:
            return Image.new("RGB", (self.request.width, self.request.height), "grey")  # A warm-up has no file.
        return uploads.crop_to_aspect(uploads.decode_image(self.image_file), self.request.width, self.request.height)

    def images(self) -> list[Image.Image]:
        """Upright RGB, neither cropped nor resized. Like the methods below, it gives a warm-up a plain stand-in."""
        if not self.request.has_image:
            return []
        return [uploads.decode_image(path) for path in images_among(self.inputs)] or [self._plain("RGB", "grey")]

    def last_frame(self) -> Image.Image | None:
        """Upright RGB, neither cropped nor resized."""
        if "last_frame" not in self.request.other_inputs:
            return None
        path = self.inputs.get("last_frame")
        return uploads.decode_image(path, "last_frame") if path else self._plain("RGB", "grey")

    def video(self) -> list[Image.Image] | None:
        """The clip's first `request.num_frames` frames, as upright RGB. They are shrunk only to bound memory."""
        if "video" not in self.request.other_inputs:
            return None
        request, path = self.request, self.inputs.get("video")
        if path is None:
            return [self._plain("RGB", "grey")] * request.num_frames
        return ClipReader(path.read_bytes()).pictures(request.num_frames, request.width, request.height)

    def mask(self) -> Image.Image | None:
        """Mode L, in which white means repaint. Of a clip, it is the first frame."""
        masks = self._masks(1)
        return masks[0] if masks else None

    def mask_frames(self) -> list[Image.Image] | None:
        """A mask for each of `request.num_frames`: a picture repeated, or a clip's frames."""
        return self._masks(self.request.num_frames)

    def _masks(self, count: int) -> list[Image.Image] | None:
        if "mask" not in self.request.other_inputs:
            return None
        path = self.inputs.get("mask", self.image_file)  # With no file, the first image's transparency is the mask.
        if path is None:
            return [self._plain("L", "white")] * count
        if not is_clip("mask", data := path.read_bytes()):
            return [uploads.decode_mask(data)] * count
        frames = ClipReader(data).pictures(count, self.request.width, self.request.height)
        return [frame.convert("L") for frame in frames]

    def _plain(self, mode: str, colour: str) -> Image.Image:
        return Image.new(mode, (self.request.width, self.request.height), colour)


class Stage:
    """Computes one part of a pipeline.

    Implement `run`; or `count_steps`, `start` and `step`, so that the runtime can stop and save between steps.

    Keep nothing about a job on `self`, and do not change an input's tensors in place: a retry reads them again.
    After a stage that streams, each chunk is an input of its own.
    """

    Options: ClassVar[type[Struct]] = NoOptions
    Input: ClassVar[type[OmniPayload]] = OmniPayload
    State: ClassVar[type[Struct] | None] = None
    """What `start` returns, if it is made of payload values. Such a stage is checkpointed and resumed."""
    streams: ClassVar[bool] = False
    """Any step may return a chunk. Otherwise only the last step returns anything."""
    ends_early: ClassVar[bool] = False
    """`count_steps` is only an upper bound: the step that returns the output is the last."""
    role: ClassVar[Role | None] = None
    """With `devices: auto`, each replica of a pool that has a denoiser gets a card of its own."""
    arguments: ClassVar[Mapping[str, ArgumentValue | Argument]] = {}
    """The request fields that the stage adds, each with a default or an `Argument`. See `job.request.arguments`."""
    only_if: ClassVar[str | None] = None
    """Names a true-or-false request field, which may be its own. Jobs in which it is false skip the stage."""
    uses_ranks: ClassVar[bool] = False
    """It shares its steps among `context.ranks`, so its pool may set `parallel`."""
    allows_previews: bool | None = None
    """Whether clients may see pictures that have not passed this stage. By default they may not if it follows the
    decoder, since it could be a watermark or a safety check.
    """
    time_share: float = 0.05
    """Its rough part of a job's time, for the progress figure."""

    def __init__(self, context: StageContext) -> None:
        self.context = context

    def rules(self) -> ModelRules | None:
        """The model's defaults and size rules. One stage of a pipeline must give them."""
        return None

    def offers(self) -> dict[str, tuple[str, ...]]:
        """Request fields that only this stage honours, each with its allowed values (the default first), or ()."""
        return {}

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=2**20, per_pixel_and_frame=3)

    def cache_rules(self) -> CacheRules | None:
        return None

    def components(self) -> tuple[str, ...]:
        """The folders of the checkpoint to download before `load`."""
        return ()

    def download(self) -> None:
        self.context.model.download(self.components())

    def identities(self) -> tuple[str, ...]:
        """Something for each set of weights that changes when they do."""
        return tuple(map(self.context.model.identity, self.components()))

    def weight_bytes(self) -> int:
        """What `load` will put on the device, worked out without loading it."""
        return 0

    def load(self) -> None:
        """Called once."""

    def warm_up(self, job: Job) -> None:
        """Touch every module, with two steps at most. `job` is very small, but has the default shape on a GPU."""

    def trace(self, job: Job) -> None:
        """Take the steps that need the most memory, on the `meta` device, so that their peak can be counted.

        If a stage has this method, its `load` is called on that device first, and may read only config files.
        """
        raise NotImplementedError

    def memory_measures(self) -> tuple[Measure, ...]:
        return ()

    def publish(self) -> dict[str, Any]:
        """Small plain data for the stages of other pools, asked for after the warm-up. It must not affect results."""
        return {}

    def preview(self, job: Job, state: Any) -> torch.Tensor | None:
        """A small uint8 (height, width, 3) guess at the result after the step just taken. It must change nothing."""
        return None

    def text_so_far(self, job: Job, state: Any) -> str | None:
        """How the revised prompt begins, after the step just taken. It must change nothing."""
        return None

    def run(self, job: Job, payload: Any) -> OmniPayload | None:
        """None is allowed for any chunk of a streamed input but the last."""
        raise NotImplementedError(f"{type(self).__name__} implements neither run() nor step()")

    def migrate_checkpoint(self, job: Job, values: dict[str, Any], step: int) -> dict[str, Any]:
        """Brings the flat values of an input (step 0) or a state that an older version saved to today's form."""
        return values

    def count_steps(self, job: Job) -> int:
        return 1

    def start(self, job: Job, payload: Any) -> Any:
        """The job's state before its first step."""
        return payload

    def step(self, job: Job, state: Any, index: int) -> OmniPayload | None:
        """Advance `state` in place. The last step returns the output."""
        return self.run(job, state)

    def batch(self, steps: Sequence[tuple[Job, Any, int]]) -> None:
        """With `max_batch`, do the heavy part of these jobs' next steps at once, for `step` to find in their scratch.

        Each is a job, its state and the step's index. The jobs have one shape and the same adapters. Change no state:
        if this raises, or leaves a job out, `step` does all the work.
        """
