"""Steerable stages that need no Diffusers, whose import would take each worker seconds."""

import os
import signal
import time
from pathlib import Path
from typing import ClassVar

import msgspec
import torch

from stagepipe import CacheEntry, CacheRules, Embed, OmniPayload, RequestError, Stage
from stagepipe.protocol.rules import SizeRule
from stagepipe.stages.extra import synthetic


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
