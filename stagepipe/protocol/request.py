"""Defines what a user asks for, and what it becomes once every default is filled in."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs, to_builtins

from stagepipe.errors import RequestError
from stagepipe.protocol.inputs import IMAGE_NAMES, INPUT_FIELDS, MOST_IMAGES

Count = Annotated[int, Meta(ge=1, le=2**62)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Guidance = Annotated[float, Meta(ge=0, le=1000)]
Sigmas = Annotated[
    list[Annotated[float, Meta(ge=0, le=1)]],
    Meta(min_length=1, description="The noise level of each step, falling. They are used as given, with no shift."),
]
Size = Annotated[
    str,
    Meta(pattern=r"^\s*(auto|[0-9]{1,9}\s*[xX*\u00d7]\s*[0-9]{1,9})\s*$", extra={"expected": "WIDTHxHEIGHT or 'auto'"}),
]
AspectRatio = Annotated[
    str,
    Meta(
        pattern=r"^\s*(auto|[0-9]{1,9}(\.[0-9]{1,9})?\s*[:/xX]\s*[0-9]{1,9}(\.[0-9]{1,9})?)\s*$",
        extra={"expected": "WIDTH:HEIGHT, such as 16:9"},
    ),
]
# A whole rate stays an integer, because the digests of requests are stored.
FrameRate = Annotated[
    Annotated[int, Meta(ge=1, le=240)] | Annotated[float, Meta(ge=1, le=240)],
    Meta(extra={"expected": "a number that is at least 1 and at most 240"}),
]
RANDOM_SEED = -1
Modality = Literal["video", "image", "audio", "text"]
OutputFormat = Literal["mp4", "npy", "png", "jpeg", "webp", "wav", "flac", "mp3", "opus", "pcm", "txt"]
FORMATS: dict[Modality, tuple[OutputFormat, ...]] = {
    "video": ("mp4", "npy"),
    "image": ("png", "jpeg", "webp", "npy"),
    "audio": ("wav", "flac", "mp3", "opus", "pcm", "npy"),
    "text": ("txt",),
}
"""The first of each is its default."""
InputKind = Literal["image", "mask", "last_frame", "video"]
MOST_OUTPUTS = 10
ArgumentValue = bool | int | float | str


class CodecOptions(Struct, frozen=True):
    """Holds the x264 settings that a request may choose."""

    crf: Annotated[int, Meta(ge=0, le=51)] = 18
    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower"] = "veryfast"


class Lora(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Names an adapter that the config lists, by `name` or by `path`. With no `expert` it applies to every one."""

    name: str | None = None
    path: str | None = None
    scale: Annotated[float, Meta(ge=-100, le=100)] = 1.0
    expert: str | None = None


class LoraFile(Struct, frozen=True, kw_only=True):
    """Points to the file of an adapter that a job uses.

    `path` is a safetensors file: an absolute path, or `OWNER/REPO/FILE` on the hub. Clients are only told `name`.
    """

    name: str
    path: str
    scale: float
    expert: str | None = None


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds one layer of generation fields: a request's, an adapter's, the config's or the model's."""

    negative_prompt: str | None = None
    size: Size | None = None
    width: Count | None = None
    height: Count | None = None
    aspect_ratio: AspectRatio | None = None
    num_frames: Count | None = None
    seconds: Seconds | None = None
    fps: FrameRate | None = None
    audio_length: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Guidance | None = None
    guidance_scale_2: Guidance | None = None
    true_cfg_scale: Guidance | None = None
    boundary_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    flow_shift: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    strength: Annotated[float, Meta(gt=0, le=1)] | None = None
    sampler: str | None = None
    sigmas: Sigmas | None = None
    extra_params: dict[str, Any] | None = None
    """Values for the model's own arguments, which `ModelRules.arguments` lists."""
    lora: list[Lora] | Lora | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_OUTPUTS)] | None = None
    enhance_prompt: bool | None = None
    max_tokens: Count | None = None
    """Of the rewritten prompt."""
    enable_frame_interpolation: bool | None = None
    frame_interpolation_exp: Annotated[int, Meta(ge=1, le=3)] | None = None
    frame_interpolation_model_path: str | None = None
    return_trajectory_latents: bool | None = None
    return_trajectory_decoded: bool | None = None
    return_trajectory_log_probs: bool | None = None
    seed: Annotated[int, Meta(ge=RANDOM_SEED)] | None = None
    output_format: OutputFormat | None = None
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    video_codec_options: CodecOptions | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    deadline_s: Annotated[float, Meta(ge=0.1, le=1e9)] | None = None
    affinity_key: Annotated[str, Meta(max_length=256, extra={"expected": "text of up to 256 characters"})] | None = None


class GenerationRequest(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """Holds a prompt and any settings. Whatever is left as None takes its default."""

    prompt: str
    modality: Modality | None = None
    """By default the first of video, image and audio that the model makes and that `output_format` can hold.

    Text is the rewritten prompt, and nothing is made from it.
    """
    image: bytes | list[bytes] | None = None
    """The reference image's file, as it was saved, or several."""
    mask: bytes | None = None
    """A picture or a clip that says what to repaint."""
    last_frame: bytes | None = None
    video: bytes | None = None
    """A clip to edit."""
    extend: bytes | None = None
    """A clip to go on from. The output is that clip and then the new frames."""

    @property
    def inputs(self) -> dict[str, bytes]:
        """The files that came with the request, each by one of `INPUT_NAMES`."""
        images = [self.image] if isinstance(self.image, bytes) else self.image or []
        if len(images) > MOST_IMAGES:
            raise RequestError(f"image: {len(images)} images are too many; the limit is {MOST_IMAGES}", param="image")
        others = {name: data for name in INPUT_FIELDS[1:] if (data := getattr(self, name)) is not None}
        return dict(zip(IMAGE_NAMES, images, strict=False)) | others


class Sampling(Struct, frozen=True, kw_only=True):
    """Holds a job's values for the fields that only some models take. A job's view shows them as they are.

    Admission refuses or ignores each of them for a model that neither gives it a default nor lists it as optional.
    """

    negative_prompt: str = ""
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    boundary_ratio: float | None = None
    flow_shift: float | None = None
    sampler: str | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    sigmas: tuple[float, ...] | None = None
    """One for each step. A job that has them has no `flow_shift`."""


class ResolvedRequest(Sampling, frozen=True, kw_only=True):
    """Holds the values that a job really uses. It is stored with the job, so a new field needs a default.

    Sound alone has 0 for its width, height, frames and fps.
    """

    prompt: str
    width: int
    height: int
    num_frames: int
    fps: int
    num_inference_steps: int
    seed: int
    loras: tuple[LoraFile, ...] = ()
    has_image: bool = False
    other_inputs: tuple[InputKind, ...] = ()
    """The kinds of input that it has besides images."""
    source_frames: int = 0
    """Of the clip that it extends. Its image is that clip's last frame."""
    n: int = 1
    enable_frame_interpolation: bool = False
    frame_interpolation_exp: int = 1
    frame_interpolation_model_path: str | None = None
    return_trajectory_latents: bool = False
    return_trajectory_decoded: bool = False
    return_trajectory_log_probs: bool = False
    modality: Modality = "video"
    output_format: OutputFormat = "mp4"
    output_compression: int = 90
    video_codec_options: CodecOptions = CodecOptions()
    priority: int = 0
    deadline_s: float | None = None
    affinity_key: str | None = None
    guided_above: float | None = 1.0
    guided_below: float = 0.0
    """Both from `ModelRules`."""
    audio_length: float | None = None
    arguments: dict[str, ArgumentValue] = {}
    """Every one of `ModelRules.arguments`."""
    enhance_prompt: bool = False
    max_tokens: int | None = None

    @property
    def input_kinds(self) -> tuple[InputKind, ...]:
        return ("image", *self.other_inputs) if self.has_image else self.other_inputs

    @property
    def duration_s(self) -> float:
        return self.audio_length or self.num_frames / self.fps

    @property
    def volume(self) -> int:
        """What a job's cost grows with: pixels times frames, or milliseconds of sound."""
        return self.width * self.height * self.num_frames or round(1000 * self.duration_s)

    @property
    def wants_trajectory(self) -> bool:
        return self.return_trajectory_latents or self.return_trajectory_decoded or self.return_trajectory_log_probs

    @property
    def is_guided(self) -> bool:
        """Each step takes a second pass, on the negative prompt."""
        if self.true_cfg_scale is not None:
            return self.true_cfg_scale > 1
        scale = self.guidance_scale or 0
        return self.guided_above is not None and (scale > self.guided_above or scale < self.guided_below)

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Jobs can share a step only if this is equal."""
        return self.width, self.height, self.num_frames, self.audio_length, self.input_kinds, self.loras

    def value_of(self, name: str) -> Any:
        """A common field or a stage's own, by name."""
        return self.arguments[name] if name in self.arguments else getattr(self, name)

    def with_values(self, values: dict[str, Any]) -> "ResolvedRequest":
        own = {name: value for name, value in values.items() if name in self.arguments}
        common = {name: value for name, value in values.items() if name not in own}
        return structs.replace(self, arguments=self.arguments | own, **common)

    def for_output(self, index: int) -> "ResolvedRequest":
        return structs.replace(self, seed=self.seed + index, n=1)

    def asked_again(self) -> dict[str, object]:
        """The fields of a GenerationRequest that resolves to this video, less the inputs and the deadline."""
        unused = ["output_compression", *["video_codec_options"] * (self.output_format != "mp4")]
        unused += ["max_tokens"] * (not self.enhance_prompt)
        unused += ["negative_prompt", "guidance_scale_2"] * (not self.is_guided)
        fields = {
            name: value for name, value in to_builtins(self).items() if name in GenerationRequest.__struct_fields__
        }
        fields |= {"lora": to_builtins(self.loras), "extra_params": self.arguments or None, "deadline_s": None}
        return fields | dict.fromkeys(unused)


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds what requests may ask for."""

    max_queued_jobs: Count = 1000
    max_pixels: Count = 1280 * 1024
    max_frames: Count = 257
    max_audio_length: Seconds = 600.0
    max_steps: Count = 1000
    max_prompt_chars: Count = 10_000
    max_upload_bytes: Count = 32 * 2**20
    max_image_pixels: Count = 50_000_000
    max_video_pixels: Count = 3840 * 2160
    max_video_frames: Count = 1000
    max_loras: Count = 4
    max_trajectory_bytes: Count = 4 * 2**30
    max_queue_s: Seconds = 24 * 3600.0
    max_run_s: Seconds | None = None
