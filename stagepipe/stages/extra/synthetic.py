"""Defines three stages with no model. Their frames depend on the prompt, the seed and every step taken."""

import hashlib
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta, Struct

from stagepipe.payload.types import Embed, Media, OmniPayload
from stagepipe.protocol.request import Settings
from stagepipe.protocol.rules import ModelRules, SizeRule
from stagepipe.stages.base import Job, Stage

_DIGEST_BYTES = 32


class SyntheticOptions(Struct, frozen=True):
    """Holds a synthetic stage's sleeps and sizes."""

    step_ms: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    output_bytes: Annotated[int, Meta(ge=0, le=2**34)] = 1024
    load_ms: Annotated[float, Meta(ge=0, le=1e9)] = 0.0


class SyntheticState(Struct):
    """Holds a job's state between two steps."""

    latent: torch.Tensor


class _SyntheticStage(Stage):
    """Sleeps and hands off as its options say."""

    Options = SyntheticOptions

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=max(self.context.options.output_bytes, _DIGEST_BYTES))

    def load(self) -> None:
        time.sleep(self.context.options.load_ms / 1000)

    def _work(self, job: Job) -> None:
        if self.context.options.step_ms and not job.warm_up:
            time.sleep(self.context.options.step_ms / 1000)

    def _carrying(self, digest: bytes) -> torch.Tensor:
        """A tensor of the configured size that starts with the digest."""
        # NumPy's zeros are pages that nobody has touched, while torch writes each one.
        tensor = torch.from_numpy(np.zeros(max(self.context.options.output_bytes, _DIGEST_BYTES), np.uint8))
        _write_digest(tensor, digest)
        return tensor if self.context.device.type == "cpu" else tensor.to(self.context.device)


class SyntheticEncoder(_SyntheticStage):
    """Stands in for a text encoder."""

    role = "encoder"

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        self._work(job)
        return OmniPayload(embed=Embed(prompt=self._carrying(_hash(job.request.prompt))))


class SyntheticDenoiser(_SyntheticStage):
    """Stands in for a denoiser."""

    role = "denoiser"
    State = SyntheticState
    time_share = 0.9

    def rules(self) -> ModelRules:
        return ModelRules(defaults=Settings(size="32x32", num_frames=5, fps=16, num_inference_steps=4))

    def count_steps(self, job: Job) -> int:
        return job.request.num_inference_steps

    def start(self, job: Job, payload: OmniPayload) -> SyntheticState:
        return SyntheticState(self._carrying(_hash(_read_digest(payload.embed.prompt), job.request.seed)))

    def step(self, job: Job, state: SyntheticState, index: int) -> OmniPayload | None:
        if not job.scratch.pop("has_slept", False):
            self._work(job)
        _write_digest(state.latent, _hash(_read_digest(state.latent), index))
        return OmniPayload(latent=state.latent) if index == self.count_steps(job) - 1 else None

    def batch(self, steps: Sequence[tuple[Job, SyntheticState, int]]) -> None:
        self._work(steps[0][0])
        for job, _, _ in steps:
            job.scratch["has_slept"] = True


class SyntheticDecoder(_SyntheticStage):
    """Stands in for a decoder."""

    role = "decoder"

    def output_size(self) -> SizeRule:
        return SizeRule(fixed=2**12 + self.context.options.output_bytes, per_pixel_and_frame=3)

    def run(self, job: Job, payload: OmniPayload) -> OmniPayload:
        self._work(job)
        request = job.request
        colours = hashlib.shake_256(_read_digest(payload.latent)).digest(request.num_frames * 12)
        quadrants = torch.frombuffer(bytearray(colours), dtype=torch.uint8).view(-1, 2, 1, 2, 1, 3)
        # With torch, not NumPy, which would keep the heartbeat's thread waiting.
        frames = quadrants.expand(-1, 2, request.height // 2, 2, request.width // 2, 3)
        frames = frames.reshape(-1, request.height, request.width, 3)
        return OmniPayload(media=Media(frames=frames), cache={"ballast": self._ballast})

    @cached_property
    def _ballast(self) -> torch.Tensor:
        """Makes `output_bytes` count on the edge to a further stage."""
        return torch.zeros(self.context.options.output_bytes, dtype=torch.uint8)


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _read_digest(tensor: torch.Tensor | None) -> bytes:
    if tensor is None:
        raise ValueError("its input is empty: the synthetic stages run in the order encoder, denoiser, decoder")
    return (tensor if tensor.is_cpu else tensor[:_DIGEST_BYTES].cpu()).numpy()[:_DIGEST_BYTES].tobytes()


def _write_digest(tensor: torch.Tensor, digest: bytes) -> None:
    if tensor.is_cpu:  # The stage is there to measure the machinery, and each torch call would add to that.
        tensor.numpy().data[:_DIGEST_BYTES] = digest
    else:
        tensor[:_DIGEST_BYTES] = torch.frombuffer(bytearray(digest), dtype=torch.uint8)
