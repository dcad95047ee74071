"""Defines what one stage hands to the next."""

from typing import Any

from msgspec import Struct, field
from torch import Tensor

MOST_ACTION_VALUES = 2**15


class HiddenStates(Struct, kw_only=True):
    """Holds a language model's hidden states."""

    output: Tensor | None = None
    layers: dict[int, Tensor] = {}


class Embed(Struct, kw_only=True):
    """Holds the embeddings that a denoiser is conditioned on."""

    prompt: Tensor | None = None
    negative_prompt: Tensor | None = None
    image: Tensor | None = None


class Ids(Struct, kw_only=True):
    """Holds token ids."""

    prompt: Tensor | list[int] | None = None
    output: Tensor | list[int] | None = None


class Codes(Struct, kw_only=True):
    """Holds a codec's discrete codes."""

    audio: Tensor | None = None


class Media(Struct, kw_only=True):
    """Holds decoded frames and sound."""

    frames: Tensor | None = None
    """uint8, (frames, height, width, 3)."""
    fps: int | None = None
    """Set it only where it differs from the request's."""
    audio: Tensor | None = None
    """float32, (channels, samples), from -1 to 1. A clip's sound starts with its first frame, and may come whole in any
    one chunk, or piece by piece."""
    sample_rate: int | None = None


class Tokens(Struct, kw_only=True):
    """Counts what a language model read and wrote."""

    prompt: int | None = None
    cached: int | None = None
    """Those of `prompt` that it did not have to read."""
    written: int | None = None
    is_cut: bool | None = None
    """A limit ended the text."""


class PayloadMeta(Struct, kw_only=True):
    """Says which chunk a payload is, and is set by the runtime.

    A payload that is not streamed is chunk 0 and the last.
    """

    chunk_index: int = 0
    last_chunk: bool = True


class OmniPayload(Struct, kw_only=True):
    """Carries one stage's output to the next.

    Values are tensors, scalars, and lists and tuples of those. Subclass it to add typed fields.
    """

    request_id: str | None = None
    hidden_states: HiddenStates = field(default_factory=HiddenStates)
    embed: Embed = field(default_factory=Embed)
    ids: Ids = field(default_factory=Ids)
    codes: Codes = field(default_factory=Codes)
    latent: Tensor | None = None
    image_latent: Tensor | None = None
    """The reference image, as the VAE encodes it."""
    media: Media = field(default_factory=Media)
    action: Tensor | None = None
    """From the last stage, in any chunk. It is reported with the job, so it may hold `MOST_ACTION_VALUES`."""
    revised_prompt: str | None = None
    """For a job with `enhance_prompt`. The runtime carries it on, as the `job.request.prompt` of later stages."""
    tokens: Tokens = field(default_factory=Tokens)
    cache: dict[str, Any] = {}
    meta: PayloadMeta = field(default_factory=PayloadMeta)
