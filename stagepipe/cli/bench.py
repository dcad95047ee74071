"""Implements `stagepipe bench`."""

from pathlib import Path

import click
import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from stagepipe.cli.load_generator import LoadGenerator
from stagepipe.cli.tables import print_table
from stagepipe.config.secrets import read_key
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.planner.summary import LoadSummary, summarise
from stagepipe.planner.workload import Workload


def run(
    workload: Workload, url: str, model: str | None, api_key_file: Path | None, image: Path | None, as_json: bool
) -> None:
    columns, console = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()), Console(stderr=True)
    was_interrupted = False
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("jobs", total=workload.jobs)
        load = LoadGenerator(
            url, read_key("api", api_key_file), _read(image) if image else None, lambda: bar.advance(task), model
        )
        try:
            uvloop.run(load.send(workload))
        except KeyboardInterrupt:
            was_interrupted = True
    for warning in sorted(load.warnings):
        click.echo(f"Warning: {warning}", err=True)
    summary = summarise(load.outcomes)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(summary)))
    else:
        _print(workload, summary)
    if was_interrupted:
        raise StagepipeError(f"interrupted after {len(load.outcomes)} of {workload.jobs} jobs")
    if not summary.completed:
        raise StagepipeError("no job completed")


def _read(image: Path) -> bytes:
    try:
        return image.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {image}: {error.strerror}") from None


def _print(workload: Workload, summary: LoadSummary) -> None:
    click.echo(f"Workload: {workload.describe()}")
    click.echo(f"Completed: {summary.completed} in {summary.duration_s:.2f} s, {summary.jobs_per_s:.4g} a second")
    click.echo("Errors: " + (", ".join(f"{count} {code}" for code, count in summary.errors.items()) or "none"))
    if not (summary.latency_s and summary.queue_wait_s):
        return
    by_shape = summary.latency_s_by_shape if len(workload.shapes) > 1 else {}
    rows = [
        ("latency", summary.latency_s),
        *((f"  {label}", spread) for label, spread in by_shape.items()),
        ("queue wait", summary.queue_wait_s),
        *((f"stage {name}", spread) for name, spread in summary.stage_s.items()),
    ]
    print_table(
        ("seconds", "jobs", "mean", "p50", "p95", "p99", "max"),
        [(name, s.count, *(f"{value:.3f}" for value in (s.mean, s.p50, s.p95, s.p99, s.max))) for name, s in rows],
    )
