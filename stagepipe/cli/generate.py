"""Implements `stagepipe generate`."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
import uvloop
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from stagepipe import logs
from stagepipe.admission.resolver import parse_fields
from stagepipe.cli.api_client import ApiClient
from stagepipe.cli.outputs import JobOutputs, numbered
from stagepipe.cli.request_fields import request_defaults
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
    with _progress_bar("loading") as update:

        def show(event: ProgressEvent) -> None:
            update(f"{event.stage} {event.step}/{event.steps}", event.progress)

        if inline:
            from stagepipe.worker.inline import InlinePipeline  # Imports torch.

            (plan,) = uvloop.run(fitted([plan]))
            result = InlinePipeline(plan).generate(request, show)
        else:
            result = uvloop.run(_through_pools(plan, request, LogSettings(log_level, log_format), show))
    _save(JobOutputs.of(result), output)


def run_on_server(client: ApiClient, overrides: tuple[str, ...], output: Path, **fields: Any) -> None:
    given = with_file_bytes(fields | {"image": list(fields["image"]) or None, "output_format": _format_of(output)})
    request = request_defaults(overrides, given)

    async def make() -> JobOutputs:
        async with client:
            return await client.make(request, None, lambda percent: update("generating", percent))

    with _progress_bar("generating") as update:
        outputs = uvloop.run(make())
    _save(outputs, output)


@contextlib.contextmanager
def _progress_bar(description: str) -> Iterator[Callable[[str, int], None]]:
    columns = (TextColumn("{task.description:<24}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda text, percent: bar.update(task, description=text, total=100, completed=percent)


def _save(outputs: JobOutputs, first: Path) -> None:
    for warning in outputs.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if outputs.revised_prompt and outputs.output_format != "txt":
        click.echo(f"Revised prompt: {outputs.revised_prompt!r}")
    if outputs.action:
        click.echo(f"Action: {msgspec.json.encode(outputs.action).decode()}")
    for index, (path, data) in enumerate(zip(numbered(first, len(outputs.files)), outputs.files, strict=True)):
        seed = outputs.seed + index
        try:
            path.write_bytes(data)
        except OSError as error:
            raise StagepipeError(f"cannot write {path}: {error.strerror}; --seed {seed} makes it again") from None
        click.echo(f"Wrote {path}: {_describe(outputs, seed)}")


def _describe(outputs: JobOutputs, seed: int) -> str:
    parts = [
        outputs.size,
        outputs.fps and f"{outputs.num_frames} frames at {outputs.fps} fps",
        outputs.sample_rate and f"{'mono' if outputs.channels == 1 else 'stereo'} at {outputs.sample_rate} Hz",
        f"seed {seed}",
    ]
    return ", ".join(part for part in parts if part)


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
