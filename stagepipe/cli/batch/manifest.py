"""Keeps the record of a batch in its output folder: `manifest.jsonl` for the next run, and `manifest.csv` for people.

A run first writes every row, each with the idempotency key of its job, and then appends each outcome. The last line
about a row counts. So a run that is killed at any point leaves enough for the next one to find the same jobs.
"""

import csv
import fcntl
import io
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self, get_args

import msgspec
from msgspec import Struct

from stagepipe import schema
from stagepipe.cli.batch.rows import RowJob
from stagepipe.cli.outputs import write_whole
from stagepipe.errors import ConfigError, RequestError
from stagepipe.protocol.jobs import Action
from stagepipe.protocol.request import OutputFormat

VERSION = 1
RECORD, TABLE = "manifest.jsonl", "manifest.csv"
_COLUMNS = ("line", "status", "seed", "files", "prompt", "revised_prompt", "error", "warnings", "job")
_EXACT_DIGITS = 15
"""A spreadsheet rounds a longer number."""


class ManifestEntry(Struct, kw_only=True):
    """Records one row. Entries are stored, so a new field needs a default."""

    version: int
    line: int | None
    """None once the row has left the list."""
    status: Literal["pending", "completed", "failed"]
    prompt: str
    seed: int | None = None
    files: list[str] = []
    error: str | None = None
    warnings: list[str] = []
    revised_prompt: str | None = None
    job: str | None = None
    action: Action | None = None
    id: str | None = None
    """None for a row that could not be read, which no later run needs to know of."""
    name: str | None = None
    key: str | None = None


class _ManifestVersion(Struct):
    """Reads the one field that every version of an entry has."""

    version: int


class BatchManifest:
    """Holds a folder's entries, and keeps other runs out of the folder while it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: list[ManifestEntry] = []
        """Of the rows that are in the list now."""
        self._earlier: dict[str, ManifestEntry] = {}
        self._has_begun = False

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self.folder / ".lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._earlier = {entry.id: entry for entry in self._read() if entry.id}
        except BaseException as error:
            self._lock.close()
            if isinstance(error, BlockingIOError):
                raise ConfigError(f"another `stagepipe batch` is writing to {self.folder}") from None
            raise
        ours = {entry.name.casefold() for entry in self._earlier.values() if entry.name}
        outputs = [path for path in self.folder.iterdir() if path.suffix.lower()[1:] in get_args(OutputFormat)]
        present = {re.sub(r"\.[0-9]+$", "", path.stem).casefold(): path.name for path in outputs}
        self._foreign = {name: file for name, file in present.items() if name not in ours}
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._has_begun:
                self._save()

    @property
    def departed(self) -> list[ManifestEntry]:
        """The rows that have left the list are remembered in case they come back, unless another took their name."""
        taken = {entry.name.casefold() for entry in self.entries if entry.name}
        return [entry for entry in self._earlier.values() if (entry.name or "").casefold() not in taken]

    def add(self, job: RowJob) -> ManifestEntry:
        """The row's entry, which is pending unless its files are here."""
        if file := self._foreign.get(job.name.casefold()):
            raise RequestError(f"name: {schema.show(file)} is in the folder, and this batch did not make it; move it")
        prompt, seed = job.fields["prompt"], str(job.fields.get("seed"))
        new = ManifestEntry(version=VERSION, line=job.line, status="pending", prompt=prompt, id=job.id, name=job.name)
        new.seed = int(seed) if re.fullmatch("[0-9]{1,20}", seed) else None
        entry = self._earlier.pop(job.id, new)
        entry.line = job.line
        is_whole = entry.status == "completed" and all(map(self.has, entry.files))
        if entry.key is None or (entry.status != "pending" and not is_whole):
            # The old key would only bring back the old outcome.
            entry.status, entry.error, entry.key = "pending", None, secrets.token_hex(16)
        self.entries.append(entry)
        return entry

    def add_bad_row(self, line: int, prompt: object, problem: str) -> ManifestEntry:
        text = prompt if isinstance(prompt, str) else ""
        self.entries.append(ManifestEntry(version=VERSION, line=line, status="failed", prompt=text, error=problem))
        return self.entries[-1]

    def has(self, name: str) -> bool:
        return (path := self.folder / name).is_file() and path.stat().st_size > 0

    def begin(self) -> None:
        """No job may be sent before this, or its key could be lost."""
        for entry in self._earlier.values():
            entry.line = None
        self._save()
        self._has_begun = True

    def record(self, entry: ManifestEntry) -> None:
        with (self.folder / RECORD).open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    def _save(self) -> None:
        write_whole(self.folder / RECORD, msgspec.json.Encoder().encode_lines([*self.entries, *self.departed]))
        write_whole(self.folder / TABLE, _as_table(self.entries))

    def _read(self) -> list[ManifestEntry]:
        path = self.folder / RECORD
        if not path.exists():
            if (table := self.folder / TABLE).exists():
                raise ConfigError(f"{table} would be overwritten, and there is no {RECORD} beside it; move it away")
            return []
        entries, lines = [], path.read_bytes().split(b"\n")
        for number, line in enumerate(lines, start=1):
            try:
                if (version := msgspec.json.decode(line, type=_ManifestVersion).version) > VERSION:
                    raise ConfigError(
                        f"{path} is of version {version}, from a later stagepipe; this one reads {VERSION}"
                    )
                entries.append(msgspec.json.decode(line, type=ManifestEntry))
            except (msgspec.DecodeError, UnicodeError) as error:
                was_cut_short = 1 < number == len(lines)
                if line.strip() and not was_cut_short:
                    raise ConfigError(f"{path}:{number} is no entry of a batch ({error}); delete that line") from None
        return entries


def _as_table(entries: Sequence[ManifestEntry]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    writer.writerows([_cell(getattr(entry, column)) for column in _COLUMNS] for entry in entries)
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel takes it for another encoding.


def _cell(value: str | int | list[str] | None) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula, and from rounding a seed."""
    text = "; ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    needs_mark = len(text) > _EXACT_DIGITS if isinstance(value, int) else text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if needs_mark else text
