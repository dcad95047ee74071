"""Takes one model's adapters through a stage's life: it fetches, checks and merges them, and reads them for jobs."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import LoraFile
from stagepipe.stages.base import Job, StageContext
from stagepipe.stages.loading.components import Component
from stagepipe.stages.lora import files
from stagepipe.stages.lora.files import UnusableAdapterError
from stagepipe.stages.lora.keys import Layout
from stagepipe.stages.lora.reader import read_adapter
from stagepipe.stages.lora.updates import Adapter, ScaledAdapter, merge


class AdapterCache:
    """Keeps the adapters that were used last on the device. A running job keeps its own alive after they leave."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._adapters: OrderedDict[object, Adapter] = OrderedDict()

    def get(self, key: object, read: Callable[[], Adapter]) -> Adapter:
        adapter = self._adapters[key] = self._adapters.pop(key) if key in self._adapters else read()
        while len(self._adapters) > self._capacity:
            self._adapters.popitem(last=False)
        return adapter


class Adapters:
    """Manages the adapters of one component. A stage passes `download`, `identities` and the loaded model on to it."""

    def __init__(
        self,
        context: StageContext,
        component: Component,
        layout: Layout,
        cache: AdapterCache,
        expert: str | None = None,
        experts: Sequence[str] = (),
    ) -> None:
        """`expert` is this one among the model's `experts`."""
        for file in (*context.adapters, *context.merged_adapters):
            if file.expert not in (None, *experts):
                known = f"its experts are {' and '.join(experts)}" if experts else "give one file for the whole model"
                raise StartupError(f"lora.adapters.{file.name}: this model has no expert '{file.expert}'; {known}")
        self._context = context
        self._component = component
        self._layout = layout
        self._cache = cache
        self._expert = expert
        self._merged = self._own(context.merged_adapters)
        # Ranks above the first are sent a job's adapters, and read no file but those that they merge.
        listed = () if context.ranks.rank else context.adapters
        self._listed = [file for file in self._own(listed) if file not in self._merged]
        self._downloaded: dict[str, Path] = {}
        self._merge_warnings: list[str] = []

    def download(self) -> None:
        for file in (*self._merged, *self._listed):
            if not Path(file.path).is_absolute() and file.path not in self._downloaded:
                with _stopping_the_launch(file):
                    self._downloaded[file.path] = _fetch(file.path)

    def identities(self) -> tuple[str, ...]:
        """One for each merged adapter. A hub file counts by its id, since nothing may be fetched yet."""
        found = []
        for position, file in enumerate(self._merged):
            with _stopping_the_launch(file):
                content = _digest(Path(file.path)) if Path(file.path).is_absolute() else file.path
            found.append(f"lora:{self._layout.part}:{self._expert}:{position}:{file.scale}:{content}")
        return tuple(found)

    def prepare(self, model: Any) -> None:
        """Checks the config's adapters against the model, and merges those that ask for it. It is still on the host."""
        if self._context.is_counting:
            return
        device = self._context.device
        self.download()  # Ranks above the first have had no call of their own.
        for file in self._listed:
            with _stopping_the_launch(file):
                self._read(file, model, torch.device("cpu"))
        for file in self._merged:
            with _stopping_the_launch(file):
                adapter = self._read(file, model, device)
                merge(model, adapter, file.scale, device)
            self._merge_warnings += _warnings(adapter, file)

    def select(self, job: Job, model: Any) -> list[ScaledAdapter]:
        """Raises RequestError for an adapter that this model cannot use, even at scale 0."""
        if self._context.is_counting:
            return []
        selected, warnings = [], list(self._merge_warnings)
        for file in self._own(job.request.loras):
            try:
                adapter = self._cached(file, model)
            except UnusableAdapterError as error:
                raise RequestError(f"lora: '{file.name}' {error}", param="lora", code="invalid_lora") from None
            warnings += _warnings(adapter, file)
            if file.scale:
                selected.append((adapter, file.scale))
        job.warnings += [warning for warning in dict.fromkeys(warnings) if warning not in job.warnings]
        return selected

    def _own(self, adapters: Sequence[LoraFile]) -> list[LoraFile]:
        return [file for file in adapters if file.expert in (None, self._expert)]

    def _cached(self, file: LoraFile, model: Any) -> Adapter:
        with _reading():
            stats = [path.stat() for path in files.sources(self._path(file))]
        versions = tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
        key = self._expert, file.path, versions
        return self._cache.get(key, lambda: self._read(file, model, self._context.device))

    def _read(self, file: LoraFile, model: Any, device: torch.device) -> Adapter:
        path = self._path(file)
        with _reading():
            path.stat()
        return read_adapter(path, model, self._layout, device, self._component.dtype)

    def _path(self, file: LoraFile) -> Path:
        if Path(file.path).is_absolute():
            return Path(file.path)
        if file.path not in self._downloaded:
            raise UnusableAdapterError("is a hub file that the config did not list when this worker started")
        return self._downloaded[file.path]


def _fetch(name: str) -> Path:
    from stagepipe.config.hub import FetchError, hub_file  # Slow to import, and a local file has no use for it.

    folder, _, file = name.rpartition("/")
    path = None
    try:
        path = hub_file(name)
        if file == files.PEFT_WEIGHTS:
            hub_file(f"{folder}/{files.PEFT_CONFIG}")
    except FetchError as error:
        raise StartupError(error.reason) from None  # Its advice is for the model, and would not help here.
    except StartupError:
        if path is None:  # Only the config may be missing: people often upload the weights alone.
            raise
    return path


def _digest(path: Path) -> str:
    digests = []
    with _reading():
        for source in files.sources(path):
            with source.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "+".join(digests)


def _warnings(adapter: Adapter, file: LoraFile) -> list[str]:
    return [sentence.replace("{name}", file.name, 1) for sentence in adapter.ignored]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnusableAdapterError(f"cannot be read ({error.strerror})") from None


@contextmanager
def _stopping_the_launch(file: LoraFile) -> Iterator[None]:
    try:
        yield
    except UnusableAdapterError as error:
        raise StartupError(f"lora.adapters.{file.name}: {file.path} {error}") from None
    except StartupError as error:
        raise StartupError(f"lora.adapters.{file.name}: {error}") from None
