"""Implements `stagepipe generate`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import click
import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from stagepipe import logs
from stagepipe.admission.resolver import parse_fields
from stagepipe.config.plan import Plan
from stagepipe.engine import JobSubscription, Submission, fitted, running_engine
from stagepipe.errors import RequestError, StagepipeError
from stagepipe.logs import LogSettings
from stagepipe.media.input_files import with_file_bytes
from stagepipe.protocol.events import ProgressEvent, Result, format_of
from stagepipe.protocol.request import GenerationRequest, OutputFormat


def run(plan: Plan, output: Path, inline: bool, log_level: str, log_format: str, **fields: object) -> None:
    logs.configure(log_level, log_format)
    request = parse_fields(GenerationRequest, with_file_bytes(fields | {"output_format": _format_of(output)}))
    columns = (TextColumn("{task.description:<24}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("loading", total=None)

        def show(event: ProgressEvent) -> None:
            bar.update(
                task, description=f"{event.stage} {event.step}/{event.steps}", total=100, completed=event.progress
            )

        if inline:
            from stagepipe.worker.inline import InlinePipeline  # Imports torch.

            (plan,) = uvloop.run(fitted([plan]))
            result = InlinePipeline(plan).generate(request, show)
        else:
            result = uvloop.run(_through_pools(plan, request, LogSettings(log_level, log_format), show))
    for warning in result.warnings:
        click.echo(f"Warning: {warning}", err=True)
    try:
        result.save(output)
    except OSError as error:
        raise StagepipeError(f"cannot write {output}: {error.strerror}; --seed {result.seed} makes it again") from None
    if result.revised_prompt and result.modality != "text":
        click.echo(f"Revised prompt: {result.revised_prompt!r}")
    if result.action:
        click.echo(f"Action: {msgspec.json.encode(result.action).decode()}")
    click.echo(f"Wrote {output}: {_describe(result)}")


def _describe(result: Result) -> str:
    parts = [
        result.width and f"{result.width}x{result.height}",
        result.fps and f"{result.num_frames} frames at {result.fps} fps",
        result.sample_rate and f"{'mono' if result.channels == 1 else 'stereo'} at {result.sample_rate} Hz",
        f"seed {result.seed}",
    ]
    return ", ".join(str(part) for part in parts if part)


async def _through_pools(
    plan: Plan, request: GenerationRequest, log_settings: LogSettings, show: Callable[[ProgressEvent], None]
) -> Result:
    async with running_engine(plan, log_settings) as engine, engine.jobs.blocking(Submission(request)) as job:
        async for event in JobSubscription(job, previews=False, chunks=False):
            if isinstance(event, ProgressEvent):
                show(event)
        return await job.result()


def _format_of(output: Path) -> str:
    """Checked first, so that no compute is spent on a file that cannot be written."""
    extension, formats = format_of(output), get_args(OutputFormat)
    if extension not in formats:
        raise RequestError(f"{output}: the extension must be one of {', '.join(f'.{name}' for name in formats)}")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise RequestError(f"{output}: {output.parent} is not a folder that can be written to")
    return extension
