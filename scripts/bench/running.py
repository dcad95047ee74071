"""What the commands share: their options, the check for a GPU, and the frame around each benchmark."""

import os
import platform
import re
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import click

from scripts.bench.comparing import timed
from scripts.bench.session import Session

Command = TypeVar("Command", bound=Callable[..., None])


def session_options(command: Command) -> Command:
    """They arrive under the names of `Session`'s fields."""
    for option in (
        click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="A setting for our servers."),
        click.option("--rounds", type=click.IntRange(1), help="Instead of each benchmark's own number."),
        click.option("--device", default="cpu", show_default=True, callback=_checked_device, help="Or cuda:N."),
    ):
        command = option(command)
    return command


def run_all(session: Session, benchmarks: Mapping[str, Callable[[Session], None]]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # Unwinds, which ends what was started.
    click.echo(f"{_hardware(session)}. Figures are medians of rounds, with the lowest and highest in brackets.")
    for name, benchmark in benchmarks.items():
        click.echo(f"\n{name} (load average {os.getloadavg()[0]:.1f})")
        click.echo(f"  Took {timed(partial(benchmark, session)):.0f} s.")
    session.report.summary()


def _checked_device(context: click.Context, parameter: click.Parameter, device: str) -> str:
    if device == "cpu":
        return device
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise click.BadParameter(f"must be cpu or cuda:N, got {device}")
    import torch

    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise click.ClickException(f"this needs the GPU cuda:{index}, but torch finds {torch.cuda.device_count()} GPUs")
    return f"cuda:{index}"


def _hardware(session: Session) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    if not session.on_gpu:
        return cpu
    import torch

    return f"{torch.cuda.get_device_name(session.device)} and {cpu}"
