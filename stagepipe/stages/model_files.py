"""The files of a Diffusers-format checkpoint, in a folder or on the hub. Nothing is touched until it is asked for."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagepipe import schema
from stagepipe.errors import StartupError
from stagepipe.protocol.request import Settings

if TYPE_CHECKING:
    from stagepipe.config.hub import HubRepository

_CONFIG_FILES = ("model_index.json", "stagepipe.json", "*/config.json", "*/scheduler_config.json")
_SAMPLES, _SAMPLE_BYTES = 64, 16 * 1024


class ModelFiles:
    def __init__(self, model: str | None, revision: str | None, weights: Mapping[str, str] | None = None) -> None:
        self.weights = dict(weights or {})
        self._model = model
        self._revision = revision
        self._hub: HubRepository | None = None

    @cached_property
    def folder(self) -> Path:
        """For a hub model this fetches the config files, but no weights."""
        if self._model is None:
            raise StartupError("this stage needs a model: set `model` in the config, or pass --model")
        if Path(self._model).is_absolute():
            return Path(self._model)
        from stagepipe.config.hub import HubRepository  # Slow to import, and a folder has no use for it.

        self._hub = HubRepository(self._model, self._revision)
        return self._hub.download(_CONFIG_FILES)

    @property
    def name(self) -> str | None:
        """The hub id, or the folder's absolute path."""
        return self._model

    @property
    def commit(self) -> str | None:
        return self.folder.name if self._hub else None

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            data = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise StartupError(f"{path} is missing: {self._model} is not a whole Diffusers-format checkpoint") from None
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        if not isinstance(data, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return data

    def own_defaults(self) -> Settings:
        path = self.folder / "stagepipe.json"
        try:
            return schema.parse(Settings, self.read_json(path.name)) if path.exists() else Settings()
        except schema.FieldError as error:
            raise StartupError(f"{path}: {error}") from None

    def download(self, components: Sequence[str]) -> None:
        if components and self.folder and self._hub:
            self._hub.download([f"{component}/*" for component in components])

    def identity(self, component: str) -> str:
        """Changes when the component does. A folder's large files are sampled: hashing them whole is slow."""
        folder = self.folder
        if self._hub:
            return f"{self._model}@{self.commit}"
        digest = hashlib.sha256((self._revision or "").encode())
        for path in sorted((folder / component).glob("[!.]*")):
            if path.is_file():
                digest.update(path.relative_to(folder).as_posix().encode() + _sample(path))
        return digest.hexdigest()


def _sample(path: Path) -> bytes:
    size = path.stat().st_size
    with path.open("rb") as file:
        blocks = [str(size).encode()]
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            blocks.append(file.read(_SAMPLE_BYTES))
    return b"".join(blocks)
