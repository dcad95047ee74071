"""Runs stagepipe and its peers in turns, and reports each ratio with its spread and its target.

With no name, it runs the first seven. `full_size` is the comparison in scripts/rehearsal.py.
"""

import importlib
import importlib.util
from typing import Any

import click

from scripts.bench import isolation
from scripts.bench.running import run_all, session_options
from scripts.bench.session import Session

COMPARISONS = ("handoff", "tcp", "overhead", "busy", "demo", "startup", "decoder_memory")
OTHERS = ("vae", "mp4", "full_size", "replay", "scaling", "scheduler", "store", "shared_store", "planner")
WITH_RAY = {"handoff", "overhead"}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(COMPARISONS + OTHERS))
@click.option(
    "--peers/--no-peers", "with_peers", default=True, help="Whether to run mosec, Ray and torch.multiprocessing."
)
@session_options
def main(names: tuple[str, ...], **options: Any) -> None:
    session, names = Session(**options), names or COMPARISONS
    if session.with_peers and WITH_RAY.intersection(names) and importlib.util.find_spec("ray"):
        isolation.restart_isolated()
    run_all(session, {name: importlib.import_module(f"scripts.bench.{name}").run for name in names})


if __name__ == "__main__":
    main()
