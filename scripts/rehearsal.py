"""Serves a checkpoint in the hub's layout, with the real shapes of Wan 2.1 1.3B and random weights.

It launches the unedited stage_configs/wan_t2v.yaml, gets an MP4 through the openai SDK and checks that it plays. Then
it compares speed, memory and frames with stock Diffusers. It finds what tiny models hide: sharded files, load
time-outs, buffer sizes, weights loaded twice. It needs about 31 GB of disk, and on a CPU 17 GB of memory.
"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from scripts.bench import full_size, main_job
from scripts.bench.full_size_checkpoint import Checkpoint
from scripts.bench.running import run_all, session_options
from scripts.bench.session import Session


@click.command(help=__doc__)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Build the checkpoint in this folder and leave it there, or use the one that is there.",
)
@click.option("--shrunk", is_flag=True, help="Use narrow models in the same layout, which takes a minute or two.")
@click.option(
    "--stored-as",
    type=click.Choice(["float32", "bfloat16"]),
    default="float32",
    show_default=True,
    help="The dtype in the files. The hub has float32, and bfloat16 takes half the disk.",
)
@click.option("--size", help="WxH. By default 832x480 on a GPU. On a CPU 96x64, and 416x240 in the comparison.")
@click.option("--frames", "num_frames", type=int, help="By default 81 on a GPU. On a CPU 5, and 17 in the comparison.")
@click.option("--steps", "num_inference_steps", type=int, help="By default 50, or 2 on a CPU. 4 in the comparison.")
@click.option("--guidance", "guidance_scale", type=float, help="At 1, a step is one pass and not two.")
@click.option("--sdk/--no-sdk", default=True, help="Whether to get a video through the SDK.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Keep that video in this file.")
@click.option("--compare/--no-compare", default=True, help="Whether to measure speed and memory afterwards.")
@click.option("--peers/--no-peers", "with_peers", default=True, help="Whether that also runs stock Diffusers.")
@session_options
def main(
    keep: Path | None, shrunk: bool, stored_as: str, sdk: bool, output: Path | None, compare: bool, **options: Any
) -> None:
    fields = {name: options.pop(name) for name in ("size", "num_frames", "num_inference_steps", "guidance_scale")}
    changes = {name: value for name, value in fields.items() if value is not None}
    if not (sdk or compare) or (output and not sdk):
        raise click.UsageError("--no-sdk needs --compare, and makes no video for --output")
    session = Session(**options)
    with full_size.prepared(session, Checkpoint(shrunk, stored_as), keep) as folder:
        parts = {"main_job": partial(main_job.run, folder=folder, changes=changes, output=output)} if sdk else {}
        parts |= {"full_size": partial(full_size.compare, folder=folder, changes=changes)} if compare else {}
        run_all(session, parts)


if __name__ == "__main__":
    main()
