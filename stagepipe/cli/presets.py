"""Implements `stagepipe presets`."""

import itertools
import re
from pathlib import Path

from stagepipe.cli.tables import print_table
from stagepipe.config.document import Document, read_text
from stagepipe.config.presets import presets


def print_presets() -> None:
    rows = [(name, Document(path).data.get("model") or "", _purpose(path)) for name, path in presets().items()]
    print_table(("preset", "model", "what it is"), rows)


def _purpose(path: Path) -> str:
    """The first sentence of the comment that the file begins with."""
    comment = itertools.takewhile(lambda line: line.startswith("#"), read_text(path).splitlines())
    return re.split(r"(?<=\.) ", " ".join(line.lstrip("# ") for line in comment))[0]
