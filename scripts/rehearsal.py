"""Serves a checkpoint with the real shapes of Wan 2.1 1.3B and random weights, beside stock Diffusers.

It finds what tiny models hide: sharded files, load time-outs, buffer sizes, weights loaded twice. It needs about 17 GB
of disk and as much memory.
"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from scripts.bench import full_size
from scripts.bench.running import run_all, session_options
from scripts.bench.session import Session


@click.command(help=__doc__)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Build the checkpoint in this folder and leave it there, or use the one that is there.",
)
@click.option("--size", help="WxH. By default 416x240, and 832x480 on a GPU.")
@click.option("--frames", "num_frames", type=int, help="By default 17, and 81 on a GPU.")
@click.option("--steps", "num_inference_steps", type=int, help="By default 4.")
@click.option("--guidance", "guidance_scale", type=float, help="By default 5. At 1, a step is one pass and not two.")
@click.option("--peers/--no-peers", "with_peers", default=True, help="Whether to run stock Diffusers.")
@session_options
def main(keep: Path | None, **options: Any) -> None:
    fields = {name: options.pop(name) for name in ("size", "num_frames", "num_inference_steps", "guidance_scale")}
    changes = {name: value for name, value in fields.items() if value is not None}
    run_all(Session(**options), {"rehearsal": partial(full_size.run, keep=keep, changes=changes)})


if __name__ == "__main__":
    main()
