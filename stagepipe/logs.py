"""Writes log lines as text or JSON. Pass `extra={"job": ..., "stage": ..., "worker": ...}` to tag one.

`extra={"fields": {...}}` adds any other values, which keep their types in JSON.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

_TAGS = ("stage", "worker", "job", "tenant", "request_id")

MODEL: ContextVar[str | None] = ContextVar("model", default=None)
"""In a server of several models, the one that the present task or callback works for."""
_MODEL_VARIABLE = "STAGEPIPE_LOG_MODEL"


@dataclass(frozen=True)
class LogSettings:
    """Says how the workers should log."""

    level: str = "warning"
    format: str = "text"


class _Formatter(logging.Formatter):
    """Formats a record with its tags, on one line that a user's text cannot break."""

    def __init__(self, as_json: bool, tags: dict[str, str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._tags = tags

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        tags = ({"model": model} if (model := MODEL.get()) else {}) | self._tags
        tags |= {tag: value for tag in _TAGS if (value := record.__dict__.get(tag))}
        tags |= {name: value for name, value in record.__dict__.get("fields", {}).items() if value is not None}
        message = record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": message, **tags}
            return json.dumps(line | ({"traceback": trace} if trace else {}))
        labels = "".join(f" {tag}={_printable(_as_word(value))}" for tag, value in tags.items())
        indented = "".join(f"\n    {_printable(row)}" for row in trace.split("\n")) if trace else ""
        return f"{time} {record.levelname:<7} {_printable(message)}{labels}{indented}"


def _as_word(value: object) -> str:
    """A value that could pass for several tags is quoted."""
    is_plain = isinstance(value, str) and " " not in value
    return str(value) if is_plain else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _printable(text: str) -> str:
    """Escape line breaks and terminal codes, so that a user's text cannot pose as a log line."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def configure(level: str, log_format: str, **tags: str) -> None:
    """Send this process's logs to stderr. Libraries are held to warnings unless the level is debug."""
    if model := os.environ.get(_MODEL_VARIABLE):
        tags = {"model": model} | tags
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json", tags))
    ours = logging.getLevelNamesMapping()[level.upper()]
    theirs = logging.INFO if ours <= logging.DEBUG else max(ours, logging.WARNING)
    logging.basicConfig(level=theirs, handlers=[handler], force=True)
    logging.getLogger("stagepipe").setLevel(ours)
    logging.captureWarnings(True)
    # The logging manual's way to stop collecting what no line shows.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def model_variables() -> dict[str, str]:
    """For a child process, so that its lines name the model too."""
    return {_MODEL_VARIABLE: model} if (model := MODEL.get()) else {}


def adopt(*libraries: str) -> None:
    """Make libraries that install their own handler log through ours."""
    for name in libraries:
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work during which the libraries warn of things that concern no user."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
