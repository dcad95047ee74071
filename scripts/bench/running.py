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
import msgspec

from scripts.bench.card_memory import card_of
from scripts.bench.comparing import timed
from scripts.bench.session import Session
from stagepipe.config.devices import visible_cards, why_no_gpu
from stagepipe.selftest.host import describe_host

Command = TypeVar("Command", bound=Callable[..., None])


def session_options(command: Command) -> Command:
    """They arrive under the names of `Session`'s fields."""
    for option in (
        click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="A setting for our servers."),
        click.option("--rounds", type=click.IntRange(1), help="Instead of each benchmark's own number."),
        click.option(
            "--device", default="cpu", show_default=True, callback=_checked_device, help="Or cuda:N, or auto."
        ),
        click.option(
            "--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Write figures here."
        ),
    ):
        command = option(command)
    return command


def run_all(session: Session, benchmarks: Mapping[str, Callable[[Session], None]]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # Unwinds, which ends what was started.
    click.echo(f"{_hardware(session)}. Figures are medians of rounds, with the lowest and highest in brackets.")
    results: dict[str, dict[str, object]] = {name: {"finished": False} for name in benchmarks}
    for name, benchmark in benchmarks.items():
        click.echo(f"\n{name} (load average {os.getloadavg()[0]:.1f})")
        results[name]["entries"] = session.report.entries = []
        try:
            took_s = timed(partial(benchmark, session))
            results[name] |= {"finished": True, "seconds": took_s}
        finally:
            _write_json(session, results)  # After each one, so that a run that is cut short leaves its figures.
        click.echo(f"  Took {took_s:.0f} s.")
    session.report.summary()


def _write_json(session: Session, results: Mapping[str, object]) -> None:
    if session.json_file:
        setting = {"hardware": _hardware(session), "device": session.device, "host": describe_host()}
        setting |= {"checkpoint": session.report.checkpoint, "settings": session.settings}
        report = {"version": 1, **setting, "benchmarks": results, "skipped": session.report.skipped}
        session.json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)))


def _checked_device(context: click.Context, parameter: click.Parameter, device: str) -> str:
    if device == "auto":
        device = "cpu" if why_no_gpu(visible_cards()) else "cuda"
    if device == "cpu":
        return device
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise click.BadParameter(f"must be cpu, cuda:N or auto, got {device}")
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
    return f"{card_of(session.device).name} and {cpu}"  # torch would leave a context on the card.
