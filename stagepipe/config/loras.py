"""Which LoRA files a request may use: those that the config lists, and those in the folders that it lists."""

import os
from collections.abc import Sequence
from pathlib import Path

from stagepipe import schema
from stagepipe.config.document import Document
from stagepipe.config.keys import LoraConfig
from stagepipe.errors import RequestError
from stagepipe.protocol.request import Lora, LoraFile, Settings

_SUFFIX = ".safetensors"


class LoraCatalogue:
    def __init__(self, config: LoraConfig, document: Document) -> None:
        locate = document.locate
        self._folders = [locate(folder, ("lora", "folders", index)) for index, folder in enumerate(config.folders)]
        self._adapters: dict[str, dict[str | None, Path]] = {}
        for name, entry in config.adapters.items():
            key = ("lora", "adapters", name)
            by_expert: dict[str | None, str] = {None: entry} if isinstance(entry, str) else dict(entry.items())
            self._adapters[name] = {}
            for expert, path in by_expert.items():
                if (file := _weights_in(locate(path, key))) is None:
                    raise schema.FieldError(key, f"{path} is neither a {_SUFFIX} file nor a folder with one")
                self._adapters[name][expert] = file

    @property
    def listed(self) -> tuple[LoraFile, ...]:
        return self.find([Lora(name=name) for name in self._adapters])

    @property
    def merged(self) -> tuple[LoraFile, ...]:
        return ()

    @property
    def names(self) -> list[str]:
        return list(self._adapters)

    def find(self, wanted: Sequence[Lora]) -> tuple[LoraFile, ...]:
        return tuple(file for lora in wanted for file in self._files_of(lora))

    def defaults_of(self, wanted: Sequence[Lora]) -> list[Settings]:
        """The layers of defaults that come with the merged adapters and with these, the lowest first."""
        return []

    def _files_of(self, lora: Lora) -> list[LoraFile]:
        asked = lora.path or lora.name
        if not asked:
            raise RequestError("lora: give the adapter's name or path", param="lora")
        listed = self._adapters.get(asked) or self._look_up(asked)
        if not listed:
            # The same answer whether or not such a file exists, so that it tells nothing about the server's disk.
            hint = schema.suggest(asked, self._adapters)
            message = f"lora: {schema.show(asked)} is not an adapter that the server's config allows; {hint}"
            raise RequestError(message, param="lora", code="lora_not_found")
        name = lora.name or Path(asked).stem
        files = [
            LoraFile(name=name, path=str(path), scale=lora.scale, expert=expert or lora.expert)
            for expert, path in listed.items()
            if None in (expert, lora.expert) or expert == lora.expert
        ]
        if not files:
            raise RequestError(f"lora: {schema.show(name)} has no part for {schema.show(lora.expert)}", param="lora")
        return files

    def _look_up(self, asked: str) -> dict[str | None, Path] | None:
        allowed = [path for parts in self._adapters.values() for path in parts.values()]
        for base in [*self._folders, Path("/")]:
            for candidate in (asked, asked + _SUFFIX):
                try:
                    file = _weights_in(Path(os.path.normpath(base / candidate)))
                except (OSError, ValueError):
                    continue
                if file and (file in allowed or any(file.resolve().is_relative_to(f) for f in self._folders)):
                    return {None: file}
        return None


def _weights_in(path: Path) -> Path | None:
    files = list(path.glob(f"*{_SUFFIX}")) if path.is_dir() else [path]
    return files[0] if len(files) == 1 and files[0].suffix == _SUFFIX and files[0].is_file() else None
