"""Reads a prompt list into rows of request fields: plain text, JSON Lines, or a table with a header."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from stagepipe import schema
from stagepipe.errors import ConfigError
from stagepipe.gateway.parsing.schemas import VideoBody

_MAX_BYTES = 64 * 2**20
_MOST_TITLE_LINES = 20
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"
_FENCE = re.compile(r"\s*```\w*\s*")
"""A list that was copied from a chat or a README often still has these around it."""
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SUMS = ("total", "totals", "grand total", "sum")

COLUMNS = {*VideoBody.__struct_fields__, "steps", "duration", "modality", "extend", "name"} - {"stream"}
"""The fields of a request, and the name of the row's file. A model may have more."""
_SYNONYMS = {
    "prompts": "prompt",
    "negative": "negative_prompt",
    "frames": "num_frames",
    "images": "image",
    "filename": "name",
    "output": "name",
}
_BY_LETTERS = {name.replace("_", ""): name for name in COLUMNS} | _SYNONYMS
_INTEGERS = ("seed", "width", "height", "num_frames", "num_inference_steps", "steps", "n", "max_tokens", "priority")
_SMALL_DECIMALS = {"guidance_scale", "guidance_scale_2", "true_cfg_scale", "cfg_scale", "boundary_ratio", "flow_shift"}
_SMALL_DECIMALS |= {"strength", "fps", "seconds", "duration", "audio_length"}
"""None of these reaches the thousands, so a comma in one is a decimal comma."""


@dataclass
class Row:
    """Holds the fields of one job, or the reason why its line cannot be one."""

    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


@dataclass
class PromptList:
    """Holds a list's rows, and a notice for each part of the file that is in none of them."""

    rows: list[Row] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def read_prompt_list(path: Path, encoding: str) -> PromptList:
    lines, suffix = _read_lines(path, encoding), path.suffix.lower()
    first = next((line.strip() for line in lines if not _is_blank_or_comment(line)), "")
    is_table = suffix in (".csv", ".tsv")
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"', first):
        if first.startswith("[") or first == "{":
            raise ConfigError(f"{path}: expected JSON Lines, which has one whole object on each line and no list")
        found = PromptList([_json_row(number, line) for number, line in _numbered(lines)])
    elif header := _find_header(lines, is_table):
        found = _read_table(path, lines, *header)
    elif is_table and first:
        advice = "add a header, or name the file .txt if it has just a prompt on each line"
        raise ConfigError(f"{path}: no column is headed 'prompt', and it begins {schema.show(first)}; {advice}")
    else:
        found = PromptList([Row(number, {"prompt": line.strip()}) for number, line in _numbered(lines)])
    if not found.rows:
        raise ConfigError(f"{path} has no prompts")
    for row in found.rows:
        prompt = row.fields.get("prompt", "")
        if not (isinstance(prompt, str) and prompt.strip()):
            row.problem = row.problem or "prompt: is required, as text that is not blank"
    return found


def _read_lines(path: Path, encoding: str) -> list[str]:
    if path.suffix.lower() in _WORKBOOKS:
        raise ConfigError(f"{path} is a workbook; save its sheet as 'CSV UTF-8'")
    cure = "save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8'), or give its --encoding, such as cp1252 or utf-16"
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except LookupError:
        raise ConfigError(f"--encoding: there is no text encoding {schema.show(encoding)}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not {encoding} text; {cure}") from None
    if "\0" in text:
        raise ConfigError(f"{path} has NUL characters, so it is not {encoding} text; {cure}")
    if len(text) > _MAX_BYTES:
        raise ConfigError(f"{path} has more than {_MAX_BYTES} characters; split it")
    # Files that were joined have a byte order mark at each joint.
    lines = (line.removeprefix("\ufeff") for line in text.removesuffix("\x1a").split("\n"))
    return ["\n" if _FENCE.fullmatch(line) else f"{line}\n" for line in lines]


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.startswith("# ")


def _numbered(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, start=1) if not _is_blank_or_comment(line))


def _field_name(heading: str) -> str:
    words = re.findall(r"[^\W_]+", heading.lower().strip().removeprefix("extra_params."))
    return _BY_LETTERS.get("".join(words), "_".join(words))


def _json_row(number: int, line: str) -> Row:
    try:
        value = msgspec.json.decode(line.strip())
    except (msgspec.DecodeError, RecursionError) as error:
        return Row(number, problem=str(error))
    if isinstance(value, str):
        return Row(number, {"prompt": value.strip()})
    if not isinstance(value, dict):
        return Row(number, problem=f"expected an object with a prompt, got {schema.show(value)}")
    fields = {_field_name(key): item for key, item in value.items()}
    return Row(number, fields, "two of its keys name the same field" if len(fields) < len(value) else None)


def _find_header(lines: Sequence[str], is_table: bool) -> tuple[int, str] | None:
    """Its index and its delimiter. A title may say "Prompts" too, so the line that names the most fields wins."""
    best, most = None, 0.0
    filled = (index for index, line in enumerate(lines) if line.strip(' \t\n,;|"'))
    for place, index in zip(range(_MOST_TITLE_LINES + 1), filled, strict=False):
        for delimiter in _DELIMITERS:
            names = [_field_name(cell) for cell in lines[index].split(delimiter)]
            known = len(COLUMNS.intersection(names))
            # In plain text, a prompt that merely has the word in it must not pass for a header.
            is_credible = is_table or known > 1 or (place == 0 and (len(names) == 1 or delimiter == "\t"))
            if "prompt" in names and is_credible and (score := known + (len(names) > 1) / 2) > most:
                best, most = (index, delimiter if len(names) > 1 else _NO_DELIMITER), score
    return best


def _read_table(path: Path, lines: Sequence[str], start: int, delimiter: str) -> PromptList:
    titles = [number for number, line in enumerate(lines[:start], start=1) if line.strip(' \t\n,;|"')]
    found = PromptList(notices=[f"line {number} is above the header, and was skipped" for number in titles])
    records = _records(lines, start, delimiter)
    names = [_field_name(heading) for heading in next(records)[1] or []]
    if "prompt" not in names:
        raise ConfigError(f"{path}:{start + 1}: the header's quotes do not match")
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise ConfigError(f"{path}:{start + 1}: two columns stand for {twice}; remove one")
    unheaded = set()
    for number, cells in records:
        if cells is None:
            problem = 'its quotes do not match; put the whole cell in quotes, and write each " within it as ""'
            found.rows.append(Row(number, problem=problem))
        elif any(cell.strip(",;") for cell in cells) and [_field_name(cell) for cell in cells] != names:
            found.rows.append(_table_row(number, names, cells, delimiter))
            unheaded |= {
                index for index, (name, cell) in enumerate(zip(names, cells, strict=False)) if cell and not name
            }
    if found.rows and (last := found.rows[-1]).fields.get("prompt", "").lower().rstrip(":") in _SUMS:
        last.problem = "it looks like a spreadsheet's row of totals; remove it, or move it up if it is a prompt"
    found.notices += [f"column {index + 1} has no heading, and was ignored" for index in sorted(unheaded)]
    return found


def _records(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells. A stray quote spoils only its own line, which has no cells."""
    csv.field_size_limit(_MAX_BYTES)
    while start < len(lines):
        rest = (lines[index].rstrip(" \n") + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield start + 1, [cell.strip() for cell in next(reader)]
            start += reader.line_num
        except csv.Error:
            yield (start := start + 1), None


def _table_row(number: int, names: Sequence[str], cells: Sequence[str], delimiter: str) -> Row:
    row = Row(number, {name: cell for name, cell in zip(names, cells, strict=False) if name and cell})
    if any(cells[len(names) :]):
        row.problem = f"it has more cells than the header; put quotes around text that has {delimiter!r} in it"
    for name, cell in row.fields.items():
        if name in _SMALL_DECIMALS and re.fullmatch(r"[0-9]+,[0-9]+", cell):
            row.fields[name] = cell.replace(",", ".")
        elif name in _INTEGERS and re.fullmatch(r"[0-9]{1,3}([.,][0-9]{3})+|[0-9.,]+[eE]\+[0-9]+", cell):
            problem = "may have been grouped or rounded by a spreadsheet; format the column as text, with plain digits"
            row.problem = row.problem or f"{name}: {schema.show(cell)} {problem}"
    return row
