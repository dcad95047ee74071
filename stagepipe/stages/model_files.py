"""Finds the files of a Diffusers-format checkpoint, in a folder or on the hub.

Nothing is touched until it is asked for.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagepipe import schema
from stagepipe.config import models
from stagepipe.errors import StartupError
from stagepipe.protocol.request import Settings

if TYPE_CHECKING:
    from stagepipe.config.hub import HubRepository

_CONFIG_FILES = (
    *models.INDEXES,
    "stagepipe.json",
    "*/config.json",
    "*/scheduler_config.json",
    "*/guider_config.json",
)
_SAMPLES, _SAMPLE_BYTES = 64, 16 * 1024


class ModelFiles:
    """Gives a stage its checkpoint's config files, folders and identities."""

    def __init__(
        self,
        model: str | None,
        revision: str | None,
        weights: Mapping[str, str] | None = None,
        pipeline: str | None = None,
    ) -> None:
        self.pipeline = pipeline
        """The Diffusers class that the config names in the place of the checkpoint's own."""
        self.weights = dict(weights or {})
        self._model = model
        self._revision = revision
        self._hub: HubRepository | None = None
        self._fetched: dict[str, Path] = {}

    @cached_property
    def folder(self) -> Path:
        """For a hub model this fetches the config files, but no weights."""
        if self._model is None:
            raise StartupError("this stage needs a model: set `model` in the config, or pass --model")
        if Path(self._model).is_absolute():
            return Path(self._model)
        self._hub, folder = models.open_on_hub(self._model, self._revision, list(_CONFIG_FILES))
        return folder

    @property
    def name(self) -> str | None:
        """The hub id, or the folder's absolute path."""
        return self._model

    @property
    def commit(self) -> str | None:
        return self.folder.name if self._hub else None

    def read_json(self, name: str) -> dict[str, Any]:
        """A Modular checkpoint's index answers for model_index.json."""
        if not (self.folder / name).exists():
            models.require_index(str(self._model), self.folder)
        return models.read_index(self.folder) if name == models.INDEX else models.read_json(self.folder / name)

    def require_own(self, components: Sequence[str]) -> None:
        """A Modular index may point anywhere. As in Diffusers, a folder's own copy beats the source that it names."""
        sources = self.read_json(models.INDEX).get("_sources", {})
        for name in filter(sources.__contains__, components):
            repo, subfolder, revision, variant = map(sources[name].get, ("repo", "subfolder", "revision", "variant"))
            is_this_revision = revision in (None, self.commit, self._revision or "main")
            is_this_repository = str(repo).lower() == str(self._model).lower() and is_this_revision
            if variant or subfolder != name or not (is_this_repository if self._hub else (self.folder / name).is_dir()):
                details = {"subfolder": subfolder, "revision": revision, "variant": variant}
                place = "".join(f", {key} {value}" for key, value in details.items() if value)
                raise StartupError(
                    f"{self._model} takes '{name}' from {repo}{place}, but only a checkpoint's own folder {name}/ is "
                    "read. Load it with ModularPipeline.from_pretrained, call load_components() and "
                    "save_pretrained(FOLDER), and serve that folder"
                )

    def own_defaults(self) -> Settings:
        path = self.folder / "stagepipe.json"
        try:
            return schema.parse(Settings, self.read_json(path.name)) if path.exists() else Settings()
        except schema.FieldError as error:
            raise StartupError(f"{path}: {error}") from None

    def weights_file(self, component: str) -> Path | None:
        """The file that stands in for a component's weights, downloaded if need be."""
        name = self.weights.get(component)
        if name is None or Path(name).is_absolute():
            return Path(name) if name else None
        if name not in self._fetched:
            from stagepipe.config.hub import hub_file

            self._fetched[name] = hub_file(name)
        return self._fetched[name]

    def download(self, components: Sequence[str]) -> None:
        own = [component for component in components if self.weights_file(component) is None]
        if own and self.folder and self._hub:
            self._hub.download([f"{component}/*" for component in own])

    def identity(self, component: str) -> str:
        """Changes when the component does. Large files on disk are sampled: hashing them whole is slow."""
        folder = self.folder
        if component in self.weights:
            return self._identity_of_file(component)
        if self._hub:
            return self._hub.identity([f"{component}/*"])
        digest = hashlib.sha256((self._revision or "").encode())
        for path in sorted((folder / component).glob("[!.]*")):
            if path.is_file():
                digest.update(path.relative_to(folder).as_posix().encode() + _sample(path))
        return digest.hexdigest()

    def _identity_of_file(self, component: str) -> str:
        """`COMPONENT=DIGEST`, by which the front process also knows that a stage loads the file."""
        name, config = self.weights[component], self.folder / component / "config.json"
        if not config.is_file():
            raise StartupError(f"weights.{component}: the model has no {component}/config.json for the file to fill")
        if Path(name).is_absolute():
            try:
                contents = _sample(Path(name))
            except OSError as error:
                raise StartupError(f"weights.{component}: cannot read {name}: {error.strerror}") from None
        else:
            from stagepipe.config.hub import hub_file_id

            contents = hub_file_id(name).encode()
        return f"{component}={hashlib.sha256(config.read_bytes() + contents).hexdigest()}"


def _sample(path: Path) -> bytes:
    size = path.stat().st_size
    with path.open("rb") as file:
        blocks = [str(size).encode()]
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            blocks.append(file.read(_SAMPLE_BYTES))
    return b"".join(blocks)
