"""Decides which LoRA files a request may use: those that the config lists, and those in the folders that it lists."""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagepipe import schema
from stagepipe.config.document import Document
from stagepipe.config.keys import AdapterConfig, LoraConfig
from stagepipe.errors import RequestError
from stagepipe.protocol.request import Lora, LoraFile, Settings

_SUFFIX = ".safetensors"
_PEFT_WEIGHTS = "adapter_model.safetensors"
_HUB_FILE = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/[^/.][^/]*)+\.safetensors")
_MOST_ENTRIES = 2000
"""A listing reads no more entries of a folder and its subfolders. A request can still name the rest."""


@dataclass(frozen=True)
class _ListedAdapter:
    """Holds one adapter of the config, with its files found."""

    name: str
    files: dict[str | None, str]
    """The path for each expert, or under None the one for all of them."""
    defaults: Settings = field(default_factory=Settings)
    is_merged: bool = False

    def files_for(self, lora: Lora) -> list[LoraFile]:
        name = lora.name or Path(lora.path or "").stem
        files = [
            LoraFile(name=name, path=path, scale=lora.scale, expert=expert or lora.expert)
            for expert, path in self.files.items()
            if None in (expert, lora.expert) or expert == lora.expert
        ]
        if not files:
            raise RequestError(f"lora: {schema.show(name)} has no part for {schema.show(lora.expert)}", param="lora")
        return files


class LoraCatalogue:
    """The catalogue turns the names and paths in a request into files, and knows each adapter's defaults."""

    def __init__(self, config: LoraConfig, document: Document) -> None:
        locate = document.locate
        self._folders = [locate(folder, ("lora", "folders", index)) for index, folder in enumerate(config.folders)]
        self._adapters = {name: _read_adapter(name, entry, document) for name, entry in config.adapters.items()}

    @property
    def listed(self) -> tuple[LoraFile, ...]:
        """The files of all the config's adapters, merged or not."""
        return tuple(file for name, adapter in self._adapters.items() for file in adapter.files_for(Lora(name=name)))

    @property
    def merged(self) -> tuple[LoraFile, ...]:
        """The files that workers merge into the weights. No job carries them."""
        return tuple(file for file in self.listed if self._adapters[file.name].is_merged)

    @property
    def names(self) -> list[str]:
        """The config's adapters, then those that are in its folders now."""
        found = sorted(name for folder in self._folders for name in self._names_in(folder))
        return list(dict.fromkeys([*self._adapters, *found]))

    def find(self, wanted: Sequence[Lora]) -> tuple[LoraFile, ...]:
        files: list[LoraFile] = []
        for lora in wanted:
            adapter = self._adapter_for(lora)
            if not adapter.is_merged:
                files += adapter.files_for(lora)
            elif lora.scale != 1 or (lora.expert and not lora.path):
                problem = "is merged into the weights, so it applies to every job at scale 1; give no scale or expert"
                raise RequestError(f"lora: '{adapter.name}' {problem}", param="lora", code="unsupported_parameter")
        return tuple(files)

    def defaults_of(self, wanted: Sequence[Lora] | None) -> dict[str, Settings]:
        """The defaults of the merged adapters and then of these, by name. None stands for all that the config lists."""
        if wanted is None:
            return {name: adapter.defaults for name, adapter in self._adapters.items()}
        merged = [adapter for adapter in self._adapters.values() if adapter.is_merged]
        used = [self._adapter_for(lora) for lora in wanted if lora.scale]  # Scale 0 equals no adapter.
        return {adapter.name: adapter.defaults for adapter in [*merged, *used] if adapter.name in self._adapters}

    def _adapter_for(self, lora: Lora) -> _ListedAdapter:
        asked = lora.path or lora.name
        if not asked:
            raise RequestError("lora: give the adapter's name or path", param="lora")
        if asked in self._adapters:
            return self._adapters[asked]
        # A remix gives both name and path, and two adapters may share a file.
        adapters = sorted(self._adapters.values(), key=lambda adapter: adapter.name != lora.name)
        parts = [(own, replace(each, files={None: own})) for each in adapters for own in each.files.values()]
        if part := next((part for own, part in parts if own == asked), None):
            return part
        for path in self._files_named(asked):
            if self._is_in_a_folder(path) or any(own == path for own, _ in parts):
                # A listed file keeps its defaults, and stays merged, under any name that a folder gives it.
                same = (part for own, part in parts if Path(own).resolve() == Path(path).resolve())
                return next(same, _ListedAdapter(path, {None: path}))
        # The same answer whether or not such a file exists, so that it tells nothing about the server's disk.
        hint = schema.suggest(asked, self._adapters)
        message = f"lora: {schema.show(asked)} is not an adapter that the server's config allows; {hint}"
        raise RequestError(message, param="lora", code="lora_not_found")

    def _files_named(self, asked: str) -> Iterator[str]:
        for base, name in itertools.product([*self._folders, Path("/")], (asked, asked + _SUFFIX)):
            try:
                file = _weights_in(Path(os.path.normpath(base / name)))
            except (OSError, ValueError):
                continue
            if file:
                yield str(file)

    def _is_in_a_folder(self, path: str) -> bool:
        return any(map(Path(path).resolve().is_relative_to, self._folders))

    def _names_in(self, folder: Path) -> Iterator[str]:
        for entry in itertools.islice(_entries_under(folder), _MOST_ENTRIES):
            name = entry.path.removeprefix(f"{folder}/")
            if not (_is_weights(entry.name) and name.isprintable()):
                continue
            with contextlib.suppress(OSError):
                if entry.is_file() and (not entry.is_symlink() or self._is_in_a_folder(entry.path)):
                    yield name.removesuffix(f"/{_PEFT_WEIGHTS}").removesuffix(_SUFFIX)


def _read_adapter(name: str, entry: str | dict[str, Any], document: Document) -> _ListedAdapter:
    key: schema.KeyPath = ("lora", "adapters", name)
    is_only_a_path = isinstance(entry, str) or entry.keys().isdisjoint(AdapterConfig.__struct_fields__)
    config = schema.parse(AdapterConfig, {"path": entry} if is_only_a_path else entry, key)
    if config.defaults.lora is not None:
        raise schema.FieldError((*key, "defaults", "lora"), "an adapter's defaults cannot name adapters")
    key = key if is_only_a_path else (*key, "path")
    if not config.path:
        raise schema.FieldError(key, "names no file")
    files: dict[str | None, str]
    if isinstance(config.path, str):
        files = {None: _locate(config.path, key, document)}
    else:
        files = {expert: _locate(path, (*key, expert), document) for expert, path in config.path.items()}
    return _ListedAdapter(name, files, config.defaults, config.merge)


def _locate(path: str, key: schema.KeyPath, document: Document) -> str:
    """A file's absolute path, or a hub id as it is. What is on the disk wins."""
    if _HUB_FILE.fullmatch(name := os.path.expandvars(path)) and not document.find(name.partition("/")[0], key):
        return name
    if (file := _weights_in(document.locate(path, key))) is None:
        raise schema.FieldError(key, f"{path} is neither a {_SUFFIX} file nor a folder with one")
    return str(file)


def _weights_in(path: Path) -> Path | None:
    if (path / _PEFT_WEIGHTS).is_file():
        return path / _PEFT_WEIGHTS
    files = [file for file in (path.iterdir() if path.is_dir() else [path]) if _is_weights(file.name)]
    return files[0] if len(files) == 1 and files[0].is_file() else None


def _is_weights(name: str) -> bool:
    return name.endswith(_SUFFIX) and not name.startswith("._")  # macOS keeps a file's attributes in `._NAME`.


def _entries_under(folder: Path) -> Iterator[os.DirEntry[str]]:
    """The nearest entries come first. Links and hidden folders are not entered."""
    waiting = deque([str(folder)])
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    waiting.append(entry.path)
                yield entry
