"""Reads and writes cache entries. The scheduler says what may be saved, and deletes what it evicts."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stagepipe.errors import PayloadError
from stagepipe.payload import packing
from stagepipe.payload.flat import Flat, map_tensors
from stagepipe.protocol.caching import CacheUse
from stagepipe.stages.base import Job
from stagepipe.worker.io import checkpoint_file
from stagepipe.worker.io.folders import SharedFolders

logger = logging.getLogger(__name__)

T = TypeVar("T")

Entry = tuple[Flat, tuple[str, ...], int]
"""Values, the warnings that came with making them, and their bytes."""


class CacheStore:
    """Loads and saves entries by key.

    An entry is a file that is never synced: it is read from memory, outlives its writer, and is safe to evict.
    """

    def __init__(self, folders: SharedFolders) -> None:
        self._folders = folders

    def load(self, key: str) -> Entry | None:
        try:
            with self._folders.reading(self._folders.layout.cache_entry(key)) as path:
                header, body = checkpoint_file.read(path)
            return packing.views(header.manifest, body), header.warnings, header.manifest.nbytes
        except (OSError, PayloadError, checkpoint_file.BadCheckpointError):
            return None

    def save(self, key: str, values: Flat, warnings: tuple[str, ...], max_bytes: int) -> int | None:
        """Its bytes, or None if it was not kept."""
        manifest, pieces = packing.lay_out(values)
        if manifest.nbytes > max_bytes:
            return None
        packing.copy_pieces(pieces, body := torch.empty(manifest.nbytes, dtype=torch.uint8))
        header = checkpoint_file.Header(
            fingerprint=key, job="", stage_index=0, step=0, warnings=warnings, manifest=manifest
        )
        path = self._folders.layout.cache_entry(key)
        try:
            checkpoint_file.write(path, path.with_suffix(".partial"), header, body, sync=False)
            self._folders.deliver(path)
        except OSError as error:
            logger.warning("could not write to the cache: %s", error)
            return None
        return manifest.nbytes


class JobCache:
    """Answers `Job.cached` for one task."""

    def __init__(self, store: CacheStore, uses: Sequence[CacheUse], device: torch.device) -> None:
        self.sizes: dict[str, int] = {}
        """By key: the entries that were found or saved."""
        self._store = store
        self._uses = {use.name: use for use in uses}
        self._device = device

    def __call__(self, job: Job, name: str, make: Callable[[], T]) -> T:
        if (use := self._uses.get(name)) is None:
            return make()
        if entry := self._store.load(use.key):
            values, warnings, self.sizes[use.key] = entry
            job.warnings.extend(warnings)
            found: dict[str, Any] = map_tensors(values, lambda tensor: tensor.to(self._device))
            value: T = found[name]
            return value
        known = len(job.warnings)
        value = make()
        warnings = tuple(job.warnings[known:])
        if use.save and (size := self._store.save(use.key, {name: value}, warnings, use.max_bytes)) is not None:
            self.sizes[use.key] = size
        return value
