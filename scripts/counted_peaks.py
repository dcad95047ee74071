"""Holds counted working memory against the resident memory of real steps on the CPU.

Usage: python -m scripts.counted_peaks FOLDER [WIDTHxHEIGHTxFRAMES ...], where FOLDER is a Wan checkpoint.
"""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from stagepipe.admission.resolver import minimal_request
from stagepipe.config.plan import load_plan
from stagepipe.stages.base import Job
from stagepipe.worker.memory import return_free_pages
from stagepipe.worker.memory_count import traced_peak
from stagepipe.worker.stage_runner import build_stages, describe

SHAPES = ("256x144x9", "320x192x9", "384x224x9")
# Otherwise glibc keeps freed tensors, and resident memory says more about it than about the stage.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(folder: str, shapes: list[str]) -> None:
    as_on_a_gpu = {"stages.denoiser.options.fold_padding": False}
    # A CPU that emulates bf16 would take hours, and makes float32 copies that a GPU does not.
    as_on_a_gpu |= {f"stages.{name}.dtype": "float32" for name in ("denoiser", "decoder")}
    plan = load_plan("wan_t2v", folder, as_on_a_gpu, cards=[])
    least = minimal_request(describe(build_stages(plan.pools[1].settings)).rules)
    print("| Stage | Shape | Counted, MiB | Measured, MiB | Off by |\n|---|---|---|---|---|")
    for pool in plan.pools[1:]:
        real, counted = (build_stages(replace(pool.settings, device=device))[0].stage for device in ("cpu", "meta"))
        real.load()
        counted.load()
        with torch.inference_mode():
            real.trace(Job("warm-up", least))
        for shape in shapes:
            request = replace(
                least, **dict(zip(("width", "height", "num_frames"), map(int, shape.split("x")), strict=True))
            )
            gc.collect()
            return_free_pages()
            Path("/proc/self/clear_refs").write_text("5")
            before = resident_bytes("VmRSS")
            with torch.inference_mode():
                real.trace(Job("real", request))
            measured, count = resident_bytes("VmHWM") - before, traced_peak(counted, request)
            figures = f"{count / 2**20:.0f} | {measured / 2**20:.0f} | {count / measured - 1:+.0%}"
            print(f"| {pool.name} | {shape} | {figures} |", flush=True)


if __name__ == "__main__":
    if not MALLOC.items() <= os.environ.items():
        sys.exit(
            subprocess.call([sys.executable, "-m", "scripts.counted_peaks", *sys.argv[1:]], env=os.environ | MALLOC)
        )
    main(sys.argv[1], sys.argv[2:] or list(SHAPES))
