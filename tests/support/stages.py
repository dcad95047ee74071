"""Stages for tests. The steerable ones log each step and act out faults that a test has planted as files."""

import os
import signal
import subprocess
import time
from pathlib import Path
from typing import ClassVar

import msgspec
import torch

from stagepipe import Argument, CacheEntry, CacheRules, Embed, OmniPayload, RequestError, Stage
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.extra import interpolator, synthetic
from stagepipe.stages.wan import decoder, denoiser, encoder


def _folder():
    return Path(os.environ["STAGEPIPE_TEST_FOLDER"])


def _read(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return None


def _act(path):
    while _read(path) in ("hold", ""):
        time.sleep(0.01)
    fault = _read(path)
    if fault and fault.endswith(" once"):
        path.unlink()
    match fault and fault.removesuffix(" once").split():
        case ["raise"]:
            raise ValueError("planted failure")
        case ["refuse", code]:
            raise RequestError("planted refusal", param="prompt", code=code)
        case ["open"]:
            (_folder() / "missing").read_bytes()
        case ["exit"]:
            os._exit(9)
        case ["kill", "server"]:
            of_fork_server = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
            os.kill(int(of_fork_server[1]), signal.SIGKILL)
            time.sleep(100)
        case ["oom"]:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        case ["cuda"]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        case ["spin", seconds]:
            end = time.monotonic() + float(seconds)
            while time.monotonic() < end:
                pass
    return fault


def _steerable(base, pool):
    class Steerable(base):
        def load(self):
            _act(_folder() / f"fault.{pool}.load.0")
            super().load()

        def step(self, job, state, index):
            if job.warm_up:
                return super().step(job, state, index)
            with (_folder() / "steps").open("a") as log:
                log.write(f"{pool} {job.id} {index}\n")
            fault = _act(_folder() / f"fault.{pool}.{job.request.seed}.{index}")
            if fault == "nan":
                state.latents = state.latents * torch.nan
            output = super().step(job, state, index)
            if fault == "noise":
                output.media.frames = torch.randint_like(output.media.frames, 256)
            return output

    return Steerable


SyntheticEncoder = _steerable(synthetic.SyntheticEncoder, "encoder")
SyntheticDecoder = _steerable(synthetic.SyntheticDecoder, "decoder")
Interpolator = _steerable(interpolator.Interpolator, "interpolator")
WanEncoder = _steerable(encoder.WanEncoder, "encoder")
WanDenoiser = _steerable(denoiser.WanDenoiser, "denoiser")


class SyntheticDenoiser(_steerable(synthetic.SyntheticDenoiser, "denoiser")):
    def batch(self, steps):
        jobs = [job for job, _, _ in steps]
        if not jobs[0].warm_up:
            with (_folder() / "batches").open("a") as log:
                log.write(" ".join(job.id for job in jobs) + "\n")
            _act(_folder() / f"fault.batch.{jobs[0].request.seed}.{steps[0][2]}")
        super().batch(steps)

    def rules(self):
        if "STAGEPIPE_TEST_FOLDER" in os.environ:  # The planner describes stages too.
            _act(_folder() / "fault.denoiser.describe.0")
        return super().rules()

    def preview(self, job, state):
        _act(_folder() / f"fault.preview.{job.request.seed}.0")


class DenoiserThatTakesImages(SyntheticDenoiser):
    def rules(self):
        return msgspec.structs.replace(
            super().rules(), tasks=("text-to-video", "image-to-video", "text-to-image", "image-to-image")
        )


class DenoiserWithAnotherState(SyntheticDenoiser):
    """An older checkpoint would load without an error, and give a wrong count."""

    class State(synthetic.SyntheticState):
        steps_taken: int = 0

    def start(self, job, payload):
        return self.State(super().start(job, payload).latent)

    def step(self, job, state, index):
        job.warnings += ["the count is wrong"] * (state.steps_taken != index)
        state.steps_taken += 1
        return super().step(job, state, index)


class StreamingDecoder(SyntheticDecoder):
    """It gives a frame at a time."""

    streams = True

    def count_steps(self, job):
        return job.request.num_frames

    def step(self, job, state, index):
        output = super().step(job, state, index)
        output.media.frames = output.media.frames[index : index + 1]
        return output


class WanDecoder(_steerable(decoder.WanDecoder, "decoder")):
    """While `fault.vae` exists, the real VAE runs out of memory midway on inputs wider than the number in it."""

    def load(self):
        super().load()
        self._vae.decoder.up_blocks[0].register_forward_pre_hook(self._limit_width)

    def start(self, job, payload):
        assert not any(entry is not None for entry in getattr(self._vae, "_feat_map", [])), "a feature cache was left"
        return super().start(job, payload)

    def _limit_width(self, module, inputs):
        if (widest := _read(_folder() / "fault.vae")) and inputs[0].shape[-1] > int(widest):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")


class Invert(Stage):
    def output_size(self):
        return SizeRule(per_pixel=12)

    def run(self, job, payload):
        with (_folder() / "steps").open("a") as log:
            log.write(f"invert {job.id} {payload.meta.chunk_index}\n")
        _act(_folder() / f"fault.invert.{job.request.seed}.{payload.meta.chunk_index}")
        payload.media.frames = 255 - payload.media.frames
        return payload


class Marked(OmniPayload):
    mark: torch.Tensor | None = None


class Marker(Stage):
    def run(self, job, payload):
        return Marked(latent=payload.latent, mark=torch.ones(2))


class Report(synthetic.SyntheticDecoder):
    """Tells the client, in a warning, what settings its worker was given."""

    class Options(synthetic.SyntheticOptions):
        word: str = ""
        number: float = 0.0
        flag: bool = False

    def run(self, job, payload):
        context, options = self.context, self.context.options
        seen = {
            "threads": torch.get_num_threads(),
            "device": str(context.device),
            "dtype": context.dtype,
            "numerics": context.numerics,
            "options": [options.word, options.number, options.flag],
        }
        job.warnings.append(msgspec.json.encode(seen).decode())
        return super().run(job, payload)


class Tint(Stage):
    arguments: ClassVar = {"tint": False, "red": Argument(255, maximum=255)}
    only_if = "tint"

    def run(self, job, payload):
        payload.media.frames = payload.media.frames.index_fill(3, torch.tensor([0]), job.request.arguments["red"])
        return payload


class DecoderWithAChild(synthetic.SyntheticDecoder):
    def load(self):
        self.child = subprocess.Popen(["sleep", "1000"])


class CachingEncoder(SyntheticEncoder):
    def cache_rules(self):
        entries = {"embed.prompt": CacheEntry(depends_on=("prompt",), max_bytes=2**16)}
        return CacheRules(entries=entries, is_whole_output=True)

    def run(self, job, payload):
        prompt = job.cached("embed.prompt", lambda: SyntheticEncoder.run(self, job, payload).embed.prompt)
        return OmniPayload(embed=Embed(prompt=prompt))


class PreviewingDenoiser(SyntheticDenoiser):
    """It also takes an image, which changes the result, and records a trajectory."""

    def rules(self):
        tasks = ("text-to-video", "image-to-video", "text-to-image")
        return msgspec.structs.replace(super().rules(), tasks=tasks, trajectory_step=SizeRule(fixed=2**12))

    def start(self, job, payload):
        state = super().start(job, payload)
        if image := job.reference_image():
            state.latent[0] += image.getpixel((0, 0))[0]
        return state

    def step(self, job, state, index):
        output = super().step(job, state, index)
        if job.trajectory:
            job.trajectory.record("latents", index, state.latent[:32].clone())
        return output

    def preview(self, job, state):
        return torch.zeros(4, 4, 3, dtype=torch.uint8)


class _PassThrough(Stage):
    arguments: ClassVar = {"filtered": False}
    only_if = "filtered"

    def run(self, job, payload):
        return OmniPayload(media=payload.media)


Filter = _steerable(_PassThrough, "filter")
