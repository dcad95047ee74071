"""Measures each option of the Wan stages: its speed against the default, and its distance from `numerics: reference`.

Every variant is loaded as a chain in this process, and they take turns at the same jobs. On a CPU the clock is this
process's CPU time, which other work on the machine distorts less than wall time. Prints a Markdown table.
"""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import click
import torch

from stagepipe.config.plan import load_plan
from stagepipe.errors import StagepipeError
from stagepipe.payload.types import OmniPayload
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.base import Job
from stagepipe.worker.stage_runner import StageRunner, build_stages, describe

PROMPTS = [
    "a red circle moving left",
    "a blue square moving up",
    "a green triangle moving right",
    "a white circle moving down",
]


class Variant:
    def __init__(self, model: str, device: str, numerics: str = "fast", max_batch: int = 1, **options: Any) -> None:
        uses = ["wan.encoder", "wan.denoiser", "wan.decoder"]
        stage = {"name": "all", "uses": uses, "devices": device, "threads": 1, "options": options}
        plan = load_plan("demo", model, {"numerics": numerics, "stages": [stage | {"max_batch": max_batch}]})
        bound_stages = build_stages(plan.pools[0].settings)
        self.admission = plan.admission({"all": describe(bound_stages)})
        self._stages = [bound.stage for bound in bound_stages]
        self._max_batch = max_batch
        runner = StageRunner(bound_stages)
        runner.download()
        runner.load()
        if device != "cpu":
            runner.warm_up(self.admission.heaviest_default_job)  # It compiles there.

    @torch.inference_mode()
    def generate(self) -> tuple[torch.Tensor, list[str]]:
        """The frames of every prompt, and the jobs' warnings."""
        encoder, denoiser, _ = self._stages
        requests = [GenerationRequest(prompt=prompt, seed=seed) for seed, prompt in enumerate(PROMPTS)]
        jobs = [Job(str(request.seed), *self.admission.resolve(request)) for request in requests]
        frames: list[torch.Tensor] = []
        for first in range(0, len(jobs), self._max_batch):
            group = [replace(job, scratch={}) for job in jobs[first : first + self._max_batch]]
            running = [(job, denoiser.start(job, encoder.run(job, OmniPayload()))) for job in group]
            for index in range(denoiser.count_steps(group[0])):
                if self._max_batch > 1:
                    denoiser.batch([(job, state, index) for job, state in running])
                outputs = [denoiser.step(job, state, index) for job, state in running]
            for job, output in zip(group, outputs, strict=True):
                frames += self._decode(job, output)
        return torch.cat(frames).cpu(), [warning for job in jobs for warning in job.warnings]

    def _decode(self, job: Job, payload: OmniPayload | None) -> Iterator[torch.Tensor]:
        decoder = self._stages[2]
        state = decoder.start(job, payload)
        return (decoder.step(job, state, index).media.frames for index in range(decoder.count_steps(job)))


@dataclass
class Row:
    variant: Variant
    remark: str
    frames: torch.Tensor
    seconds: list[float] = field(default_factory=list)


def variants(shape: str, tile: int, backend: str) -> dict[str, dict[str, Any]]:
    return {
        "default": {},
        "numerics: reference": {"numerics": "reference"},
        "max_batch: 4": {"max_batch": 4},
        "step_cache: {method: first_block, threshold: 0.1}": {
            "step_cache": {"method": "first_block", "threshold": 0.1}
        },
        "step_cache: {method: first_block, threshold: 0.2}": {
            "step_cache": {"method": "first_block", "threshold": 0.2}
        },
        "step_cache: {method: taylor, interval: 2}": {"step_cache": {"method": "taylor", "interval": 2}},
        "step_cache: {method: taylor, interval: 4}": {"step_cache": {"method": "taylor", "interval": 4}},
        "guidance_interval: [0, 0.5]": {"guidance_interval": [0, 0.5]},
        "guidance_reuse: 0.5": {"guidance_reuse": 0.5},
        f"compile: [{shape}]": {"compile": [shape]},
        f"attention_backend: {backend}": {"attention_backend": backend},
        "fp8_weights: true": {"fp8_weights": True},
        "fp8_matmul: true": {"fp8_matmul": True},
        "offload: true": {"offload": True},
        "vae_dtype: bfloat16": {"vae_dtype": "bfloat16"},
        f"vae_tile: {tile}": {"vae_tile": tile},
    }


def distance(frames: torch.Tensor, reference: torch.Tensor) -> str:
    difference = frames.double() - reference.double()
    squared = float(difference.square().mean())
    psnr = f"{10 * math.log10(255**2 / squared):.0f} dB" if squared else "equal"
    return f"{int(difference.abs().max())} | {psnr}"


def skipped_share(warnings: list[str]) -> str:
    counts = [[int(word) for word in line.split() if word.isdecimal()] for line in warnings if "step cache" in line]
    return f"skips {sum(count[0] for count in counts) / sum(count[1] for count in counts):.0%}" if counts else ""


@click.command(help=__doc__)
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
@click.option("--model", default="demo", show_default=True, help="A text-to-video checkpoint, run at its defaults.")
@click.option("--rounds", default=9, show_default=True, type=click.IntRange(min=2))
@click.option("--only", multiple=True, help="Measure only the variants whose names contain this.")
def main(device: str, model: str, rounds: int, only: tuple[str, ...]) -> None:
    device = "cuda:0" if device == "cuda" else device
    clock = time.process_time if device == "cpu" else time.perf_counter  # Each run ends with a copy to the host.
    exact = Variant(model, device, "reference")
    reference, usual = exact.generate()[0], exact.admission.defaults
    del exact
    shape = f"{usual['width']}x{usual['height']}x{usual['num_frames']}"
    backend = "_native_math" if device == "cpu" else "_native_cudnn"
    rows: dict[str, Row] = {}
    for name, settings in variants(shape, 256 if usual["width"] > 256 else 32, backend).items():
        if only and name != "default" and not any(part in name for part in only):
            continue
        began = time.perf_counter()
        try:
            variant = Variant(model, device, **settings)
        except StagepipeError as error:
            click.echo(f"left out: {error}", err=True)
            continue
        remark = f"starts in {time.perf_counter() - began:.0f} s" if "compile" in settings else ""
        frames, warnings = variant.generate()
        rows[name] = Row(variant, remark or skipped_share(warnings), frames)
    for _ in range(rounds):
        for row in rows.values():
            began = clock()
            row.variant.generate()
            row.seconds.append(clock() - began)

    default = rows["default"].seconds
    click.echo(f"{shape} on {device}: a default job takes {statistics.median(default) / len(PROMPTS):.2f} s\n")
    click.echo("| Setting | Speed | Middle half of rounds | Most levels off | PSNR | |\n|---|---|---|---|---|---|")
    for name, row in rows.items():
        low, middle, high = statistics.quantiles([usual / own for usual, own in zip(default, row.seconds, strict=True)])
        speed = f"{middle:.2f}x | {low:.2f}-{high:.2f}"
        click.echo(f"| `{name}` | {speed} | {distance(row.frames, reference)} | {row.remark} |")


if __name__ == "__main__":
    main()
