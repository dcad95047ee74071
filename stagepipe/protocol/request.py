"""What a user asks for, and what it becomes once every default is filled in."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1, le=2**62)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Guidance = Annotated[float, Meta(ge=0, le=1000)]
Size = Annotated[
    str,
    Meta(pattern=r"^\s*(auto|[0-9]{1,9}\s*[xX*]\s*[0-9]{1,9})\s*$", extra={"expected": "WIDTHxHEIGHT or 'auto'"}),
]
OutputFormat = Literal["mp4", "npy"]


class CodecOptions(Struct, frozen=True):
    """The x264 settings that a request may choose."""

    crf: Annotated[int, Meta(ge=0, le=51)] = 18
    preset: Literal["ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower"] = "veryfast"


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One layer of generation fields: a request's, the config's, the checkpoint's or the family's."""

    negative_prompt: str | None = None
    size: Size | None = None
    width: Count | None = None
    height: Count | None = None
    num_frames: Count | None = None
    seconds: Seconds | None = None
    fps: Annotated[int, Meta(ge=1, le=240)] | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Guidance | None = None
    flow_shift: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    output_format: OutputFormat | None = None
    video_codec_options: CodecOptions | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None
    deadline_s: Seconds | None = None


class GenerationRequest(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """A prompt and any settings. Whatever is left as None takes its default."""

    prompt: str


class ResolvedRequest(Struct, frozen=True, kw_only=True):
    """The values that a job really uses. It is stored with the job, so a new field needs a default."""

    prompt: str
    width: int
    height: int
    num_frames: int
    fps: int
    num_inference_steps: int
    seed: int
    negative_prompt: str = ""
    guidance_scale: float | None = None
    flow_shift: float | None = None
    output_format: OutputFormat = "mp4"
    video_codec_options: CodecOptions = CodecOptions()
    priority: int = 0
    deadline_s: float | None = None


class Limits(Struct, frozen=True, kw_only=True):
    max_queued_jobs: Count = 1000
    max_pixels: Count = 1280 * 1024
    max_frames: Count = 257
    max_steps: Count = 1000
    max_prompt_chars: Count = 10_000
    max_upload_bytes: Count = 32 * 2**20
    max_queue_s: Seconds = 24 * 3600.0
    max_run_s: Seconds | None = None
