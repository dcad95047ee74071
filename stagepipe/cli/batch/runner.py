"""Makes the rows of a batch that are still missing, a few at a time."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from stagepipe.cli.batch.makers import Maker
from stagepipe.cli.batch.manifest import TABLE, BatchManifest, ManifestEntry
from stagepipe.cli.batch.prompt_list import PromptList
from stagepipe.cli.batch.rows import RowJob, RowResolver
from stagepipe.cli.outputs import JobOutputs, numbered, write_whole
from stagepipe.errors import JobError, RequestError, StagepipeError

_Pending = tuple[RowJob, ManifestEntry]
_MOST_WARNINGS = 20


def show_rows(file: Path, prompts: PromptList) -> bool:
    """Prints each row as it was read. True if none is bad."""
    for notice in prompts.notices:
        click.echo(f"Warning: {notice}", err=True)
    for row in prompts.rows:
        if row.problem:
            click.echo(f"{file}:{row.line}: {row.problem}", err=True)
        else:
            click.echo(json.dumps(row.fields, sort_keys=True, ensure_ascii=False))
    return not any(row.problem for row in prompts.rows)


class Batch:
    """Runs one prompt list into one folder."""

    def __init__(self, file: Path, folder: Path, maker: Maker, defaults: Mapping[str, Any], concurrency: int) -> None:
        self._file, self._maker, self._defaults, self._concurrency = file, maker, defaults, concurrency
        self._manifest = BatchManifest(folder)
        self._console = Console(stderr=True)
        self._warned: set[str] = set()

    async def run(self, prompts: PromptList) -> bool:
        """True if every row has its files."""
        try:
            async with self._maker:
                await self._maker.served_name(self._defaults.get("model"))
                with self._manifest:
                    pending = await self._plan(prompts)
                    self._manifest.begin()
                    try:
                        await self._make_all(pending)
                    finally:
                        self._summarize(pending)
        except OSError as error:
            raise StagepipeError(f"cannot write to {self._manifest.folder}: {error.strerror or error}") from None
        return all(entry.status == "completed" for entry in self._manifest.entries)

    async def _plan(self, prompts: PromptList) -> list[_Pending]:
        resolver, pending = RowResolver(self._maker, self._defaults, self._file.parent), []
        for row in prompts.rows:
            try:
                job = await resolver.resolve(row)
                if (entry := self._manifest.add(job)).status == "pending":
                    pending.append((job, entry))
            except RequestError as error:
                self._report(self._manifest.add_bad_row(row.line, row.fields.get("prompt"), str(error)))
        for notice in (*prompts.notices, *resolver.notices):
            self._warn(notice)
        return pending

    async def _make_all(self, pending: list[_Pending]) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        total, queue = len(self._manifest.entries), iter(pending)
        with Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal) as bar:
            task = bar.add_task("", total=total, completed=total - len(pending))
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(self._concurrency, len(pending))):
                        workers.create_task(self._work_through(queue, lambda: bar.advance(task)))
            except* (StagepipeError, OSError) as errors:
                raise errors.exceptions[0] from None

    async def _work_through(self, queue: Iterator[_Pending], advance: Callable[[], None]) -> None:
        for job, entry in queue:
            try:
                # A row whose file was deleted has its seed in the manifest, and so gets the same file again.
                request = await asyncio.to_thread(job.request) | ({} if entry.seed is None else {"seed": entry.seed})
                outputs = await self._maker.make(request, entry.key)
            except (RequestError, JobError) as error:
                entry.status, entry.error = "failed", str(error)
            else:
                entry.files = await asyncio.to_thread(self._write, job, entry, outputs)
                entry.status, entry.seed, entry.job = "completed", outputs.seed, outputs.id
                entry.warnings, entry.revised_prompt = outputs.warnings, outputs.revised_prompt
                entry.action = outputs.action
            self._manifest.record(entry)
            self._report(entry)
            advance()

    def _write(self, job: RowJob, entry: ManifestEntry, outputs: JobOutputs) -> list[str]:
        paths = numbered(self._manifest.folder / f"{job.name}.{outputs.output_format}", len(outputs.files))
        for path, data in zip(paths, outputs.files, strict=True):
            if not (path.name in entry.files and self._manifest.has(path.name)):  # Its owner may have retouched it.
                write_whole(path, data)
        return [path.name for path in paths]

    def _report(self, entry: ManifestEntry) -> None:
        if entry.error:
            click.echo(f"{self._file}:{entry.line}: {entry.error}", err=True)
            return
        for warning in entry.warnings:
            self._warn(warning, f"line {entry.line}: ")
        if not self._console.is_terminal:
            click.echo(f"Wrote {', '.join(entry.files)}: line {entry.line}, seed {entry.seed}")

    def _warn(self, warning: str, where: str = "") -> None:
        """Many rows often have the same warning, and the manifest has them all."""
        if warning not in self._warned and (not where or len(self._warned) < _MOST_WARNINGS):
            self._warned.add(warning)
            click.echo(f"Warning: {where}{warning}", err=True)

    def _summarize(self, pending: list[_Pending]) -> None:
        manifest = self._manifest
        counts, made = Counter(e.status for e in manifest.entries), sum(e.status == "completed" for _, e in pending)
        parts = {"made": made, "already done": counts["completed"] - made, "failed": counts["failed"]}
        parts["left for the next run"] = counts["pending"]
        told = ", ".join(f"{count} {what}" for what, count in parts.items() if count or what == "made")
        click.echo(f"{len(manifest.entries)} rows: {told}. See {manifest.folder / TABLE}")
        if kept := sum(manifest.has(name) for entry in manifest.departed for name in entry.files):
            click.echo(f"{kept} of the folder's files are of rows that have changed or left the list, and were kept.")
