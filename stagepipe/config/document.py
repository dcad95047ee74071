"""Reads a config's text as plain data, with a memory of where each key came from.

Scalars stay text until the schema says what they should be, which avoids YAML 1.1's guesses (`no`, `010`, `1e-3`).
"""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from stagepipe import schema
from stagepipe.config.presets import expand, with_variables
from stagepipe.errors import ConfigError
from stagepipe.schema import KeyPath

_MAX_BYTES = 2**20
_MAX_KEYS = 20_000
_MAX_DEPTH = 32
_A_CONFIG = "a mapping with a 'stages' list; `stagepipe init` writes one"


class Document:
    """Holds a config's data, takes overrides, and words errors with their file and line."""

    def __init__(self, path: Path, data: dict[str, Any] | None = None, expected: str = _A_CONFIG) -> None:
        """With `data`, nothing is read: the document stands for the model that `path` names."""
        self.path = path
        self.is_file = data is None
        self._origins: dict[KeyPath, str] = {(): f"{path}:1" if self.is_file else str(path)}
        self.data: dict[str, Any] = {}
        if self.is_file:
            data = self._parse(read_text(path), (), None)
        if not isinstance(data, dict):
            raise self.error((), f"expected {expected}")
        self.data = data

    def error(self, key: KeyPath, problem: str) -> ConfigError:
        return ConfigError(": ".join(filter(None, [self._origin_of(key), schema.dotted(self._by_name(key)), problem])))

    def set_text(self, assignment: str) -> None:
        """Apply `dotted.key=value`. The value is YAML if it starts like a list, a mapping or a quoted string."""
        name, equals, text = assignment.partition("=")
        origin = f"--set {name}"
        if not equals or not name.strip():
            raise ConfigError(f"--set {schema.without_passwords(assignment)}: expected dotted.key=value")
        text = text.strip()
        is_yaml = text[:1] in ("[", "{", '"', "'") or text in ("null", "~")
        self.set(name.strip(), self._parse(text, ("--set",), origin) if is_yaml else text, origin)

    def set(self, name: str, value: object, origin: str) -> None:
        key = self._by_index(name, origin)
        node: Any = self.data
        for depth, part in enumerate(key, start=1):
            can_hold_part = isinstance(node, list if isinstance(part, int) else dict)
            if not can_hold_part:
                raise ConfigError(f"{origin}: {schema.dotted(key[: depth - 1])} is not a mapping")
            if depth == len(key):
                node[part] = value
            elif isinstance(part, str) and node.get(part) is None:
                node[part] = {}
                self._origins[key[:depth]] = origin
            node = node[part]
        self._origins = {known: where for known, where in self._origins.items() if known[: len(key)] != key}
        self._origins[key] = origin

    def find(self, name: str, key: KeyPath) -> Path | None:
        """A relative path in the file is looked for beside it first; one from a flag, only in the current folder."""
        bases = [self.path.parent, Path()] if self._origin_of(key).startswith(f"{self.path}:") else [Path()]
        # A file whose name really has a `$` in it wins. An empty variable must not stand for the folder itself.
        spellings = [name] * ("$" in name) + [str(expand(name))] * bool(os.path.expandvars(name))
        found = filter(os.path.exists, (base / spelling for spelling in spellings for base in bases))
        # Only folders are resolved: a file in the hub's cache is a link to a blob that has lost its extension.
        return next((path.resolve() if path.is_dir() else path.absolute() for path in found), None)

    def locate(self, name: str, key: KeyPath) -> Path:
        if path := self.find(name, key):
            return path
        try:
            raise self.error(key, f"there is no {with_variables(name, key)}")
        except schema.FieldError as error:
            raise self.error(key, error.problem) from None

    def _origin_of(self, key: KeyPath) -> str:
        return next(self._origins[key[:end]] for end in range(len(key), -1, -1) if key[:end] in self._origins)

    def _names(self) -> list[object]:
        stages = self.data.get("stages")
        return [s.get("name") if isinstance(s, dict) else None for s in stages] if isinstance(stages, list) else []

    def _by_index(self, name: str, origin: str) -> KeyPath:
        first, *rest = name.split(".")
        if first != "stages" or not rest:
            return (first, *rest)
        names = self._names()
        if rest[0] not in names:
            raise ConfigError(f"{origin}: there is no stage '{rest[0]}'; {schema.suggest(rest[0], map(str, names))}")
        return (first, names.index(rest[0]), *rest[1:])

    def _by_name(self, key: KeyPath) -> KeyPath:
        match key:
            case ("stages", int(index), *rest) if index < len(names := self._names()) and names[index]:
                return ("stages", str(names[index]), *rest)
        return key

    def _parse(self, text: str, key: KeyPath, origin: str | None) -> Any:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line, source, problem = _locate_problem(text, error)
            raise ConfigError(f"{origin or f'{self.path}:{line + 1}'}: {problem}: {schema.show(source)}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise ConfigError(f"{origin or self.path}: not valid YAML: {str(error).splitlines()[0]}") from None
        return self._plain(root, key, origin) if root else None

    def _plain(self, node: yaml.Node, key: KeyPath, origin: str | None) -> Any:
        self._origins.setdefault(key, origin or f"{self.path}:{node.start_mark.line + 1}")
        if len(self._origins) > _MAX_KEYS or len(key) > _MAX_DEPTH:
            raise self.error(key[:2], "too large or too deeply nested; does an alias refer to itself?")
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*key, index), origin) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, origin)
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, key: KeyPath, origin: str | None) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = str(name_node.value)
            first_seen = self._origins.get((*key, name))
            self._origins[*key, name] = origin or f"{self.path}:{name_node.start_mark.line + 1}"
            if name in own:
                raise self.error((*key, name), f"duplicate key; it is also set at {first_seen}")
            value = self._plain(value_node, (*key, name), origin)
            if name != "<<":
                own[name] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise self.error((*key, name), "only mappings can be merged")
                inherited = parent | inherited
        return inherited | own


def _locate_problem(text: str, error: yaml.MarkedYAMLError) -> tuple[int, str, str | None]:
    """The parser stumbles over a no-break space only on a later line, and over a tab without naming it."""
    lines, at = text.split("\n"), error.problem_mark.line if error.problem_mark else 0
    for number, line in enumerate(lines[: at + 1]):
        if ":\u00a0" in line or line.lstrip(" -").startswith("\u00a0"):
            return number, line, "a no-break space (U+00A0) is not allowed here; use a plain one"
    source = lines[at] if at < len(lines) else ""
    return at, source, "a tab is not allowed here; use spaces" if "\t" in source else error.problem


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path}: larger than {_MAX_BYTES} bytes")
    try:
        # JSON's rule for telling UTF-8, -16 and -32 apart, with or without a BOM, is also YAML's.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
