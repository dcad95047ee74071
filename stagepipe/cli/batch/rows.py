"""Turns the rows of a prompt list into jobs, each with an identity and a file name that do not depend on its line."""

import functools
import hashlib
import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

from stagepipe import schema
from stagepipe.admission.resolver import parse_fields
from stagepipe.cli.batch.makers import Maker
from stagepipe.cli.batch.prompt_list import COLUMNS, Row
from stagepipe.cli.request_fields import over_defaults
from stagepipe.errors import RequestError
from stagepipe.gateway.parsing.bodies import parse_json
from stagepipe.gateway.parsing.fields import flatten_fields
from stagepipe.gateway.parsing.schemas import GenerationBody
from stagepipe.gateway.responses.results import refuse_trajectory
from stagepipe.protocol.events import format_of
from stagepipe.protocol.request import GenerationRequest, OutputFormat

_FILE_FIELDS = {name: kind for kind, names in GenerationBody.input_fields.items() for name in names}
_FILE_FIELDS["extend"] = "extend"
_TEXTS = ("prompt", "negative_prompt")
_SLUG_CHARS, _LONGEST_NAME_BYTES = 40, 200


@dataclass(frozen=True)
class RowJob:
    """Holds the request that one row stands for. Its input files are paths until it is sent."""

    line: int
    id: str
    name: str
    """Of its file, without the extension."""
    fields: dict[str, Any]

    def request(self) -> dict[str, Any]:
        files = {kind: [_read(kind, one) for one in self.fields[kind]] for kind in self.fields.keys() & _FILE_FIELDS}
        return self.fields | {kind: found if kind == "image" else found[0] for kind, found in files.items()}


class RowResolver:
    """Gives each row its defaults, its input files, its identity and its name. A bad row raises RequestError."""

    def __init__(self, maker: Maker, defaults: Mapping[str, Any], beside: Path) -> None:
        self._maker, self._defaults, self._beside = maker, defaults, beside
        self._seen: Counter[str] = Counter()
        self._lines_by_name: dict[str, int] = {}
        self._digest_of = functools.cache(_file_digest)
        self.notices: dict[str, None] = {}

    async def resolve(self, row: Row) -> RowJob:
        if row.problem:
            raise RequestError(row.problem)
        fields = self._with_defaults(row)
        model = None if fields.get("model") is None else str(fields["model"])
        fields["model"] = await self._maker.served_name(model)
        await self._drop_unknown(fields)
        if trajectory := {name: value for name, value in fields.items() if name.startswith("return_trajectory")}:
            refuse_trajectory(parse_fields(GenerationRequest, {"prompt": "", **trajectory}))
        for given in [name for name in fields if name in _FILE_FIELDS]:
            if (kind := _FILE_FIELDS[given]) != given and kind in fields:
                raise RequestError(f"{given}: the row also has {kind}, which means the same; keep one")
            if files := self._files(kind, fields.pop(given)):
                fields[kind] = files
        name = _take_name(fields)
        identity = self._identity(fields | {"name": name})
        name = name or f"{_slug(fields['prompt'])}-{identity[:8]}"
        if not name.isascii() and sys.getfilesystemencoding() != "utf-8":
            raise RequestError(f"name: this locale cannot name a file {schema.show(name)}; set LANG=C.UTF-8")
        if (other := self._lines_by_name.setdefault(name.casefold(), row.line)) != row.line:
            raise RequestError(f"name: line {other} is also named {schema.show(name)}")
        return RowJob(row.line, identity, name, fields)

    def _with_defaults(self, row: Row) -> dict[str, Any]:
        warnings: list[str] = []
        own = flatten_fields(row.fields, warnings)
        self.notices |= dict.fromkeys(f"line {row.line}: {warning}" for warning in warnings)
        return over_defaults(self._defaults, own)

    async def _drop_unknown(self, fields: dict[str, Any]) -> None:
        """A column of notes is no part of the job, so to edit it must not have the row made again."""
        if unknown := [name for name in fields if name not in COLUMNS]:
            own = {name.lower(): name for name in (await self._maker.describe(fields["model"])).arguments}
            for name in unknown:
                value = fields.pop(name)
                if name.lower() in own:
                    fields[own[name.lower()]] = value
                    continue
                hint = schema.suggest(name, sorted({*COLUMNS, *own}))
                advice = f"; {hint}" if hint.startswith("did you") else ""
                self.notices[f"{schema.show(name)} is no field of {fields['model']}, and was ignored{advice}"] = None

    def _files(self, kind: str, value: object) -> list[Path | str]:
        if isinstance(value, str) and re.match(r'\[\s*"', value):
            value = parse_json(value, kind)
        names: list[Any] = [name for name in (value if isinstance(value, list) else [value]) if name != ""]
        if not all(isinstance(name, str) for name in names) or (len(names) > 1 and kind != "image"):
            raise RequestError(f"{kind}: expected a file's path or a URL, got {schema.show(value)}")
        return [name if re.match("data:|https?://", name) else self._find(kind, name) for name in names]

    def _find(self, kind: str, name: str) -> Path:
        """A list that was written on Windows has backslashes."""
        try:
            spellings = [Path(spelling).expanduser() for spelling in (name, name.replace("\\", "/"))]
            for path in (base / spelling for base in (self._beside, Path()) for spelling in spellings):
                if path.is_file():
                    self._digest_of(path)
                    return path
        except (OSError, RuntimeError) as error:
            raise RequestError(f"{kind}: cannot read {schema.show(name)}: {error}") from None
        raise RequestError(f"{kind}: there is no file {schema.show(name)} beside the list or in the current folder")

    def _identity(self, fields: Mapping[str, Any]) -> str:
        """Identities are stored, so this form must stay as it is. Rows that are alike are told apart by a count."""
        plain = {name: value if name in _TEXTS else self._plain(value) for name, value in fields.items()}
        text = json.dumps(plain, sort_keys=True)
        self._seen[text] += 1
        return hashlib.sha256(f"{self._seen[text]} {text}".encode()).hexdigest()[:24]

    def _plain(self, value: object) -> object:
        """A spreadsheet may save 4 as 4.0 and true as TRUE, and the row is still the same."""
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, Path):
            return self._digest_of(value)
        text = str(value).strip()
        if re.fullmatch(r"[-+]?[0-9]{1,20}(\.[0-9]{0,8})?", text):
            return f"{Decimal(text).normalize():f}"
        return text.lower() if text.lower() in ("true", "false") else value


def _take_name(fields: dict[str, Any]) -> str | None:
    """The name that the row gives its file. An extension on it picks the format."""
    if not (name := str(fields.pop("name", "")).strip()):
        return None
    if not re.fullmatch(r"\w[\w .,()+-]*", name) or len(name.encode()) > _LONGEST_NAME_BYTES:
        rule = f"use letters and digits, with spaces or _.,()+- after the first, in at most {_LONGEST_NAME_BYTES} bytes"
        raise RequestError(f"name: {schema.show(name)} is no plain file name; {rule}")
    if (extension := format_of(Path(name))) in get_args(OutputFormat):
        name, fields["output_format"] = Path(name).stem, extension
    if re.search(r"\.[0-9]+$", name):
        raise RequestError(f"name: {schema.show(name)} ends in a dot and a number, as a job's further outputs do")
    return name


def _slug(prompt: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:_SLUG_CHARS].rstrip("-") or "row"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(kind: str, source: Path | str) -> bytes | str:
    try:
        return source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise RequestError(f"{kind}: cannot read {schema.show(str(source))}: {error.strerror}") from None
