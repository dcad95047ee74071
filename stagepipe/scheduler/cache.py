"""Tracks which cache entries exist, within a budget of bytes. Workers read and write them in `worker/io/cache.py`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

_LEAST_BYTES = 16 * 1024
"""What even the smallest entry counts as, so that their number is bounded too."""


@dataclass
class _IndexEntry:
    """Records one entry's size, and who depends on it."""

    nbytes: int
    is_written: bool = False
    holders: int = 1
    """Its writer, or the jobs that count on finding it."""


class CacheIndex:
    """Reserves room for entries, and evicts the least recently used that no job holds."""

    def __init__(self, max_bytes: int, on_drop: Callable[[str], None]) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._on_drop = on_drop
        self._entries: dict[str, _IndexEntry] = {}
        self._evictable: OrderedDict[str, None] = OrderedDict()
        """The least recently used first."""
        self._held_bytes = 0

    def query(self, key: str) -> bool:
        if key in self._evictable:
            self._evictable.move_to_end(key)
        return key in self._entries and self._entries[key].is_written

    def allocate(self, key: str, nbytes: int) -> bool:
        """If True, the caller may write the entry, and must call `finish`."""
        nbytes = max(nbytes, _LEAST_BYTES)
        if key in self._entries or self._held_bytes + nbytes > self._max_bytes:
            return False
        while self.nbytes + nbytes > self._max_bytes:
            self._drop(next(iter(self._evictable)))
        self._entries[key] = _IndexEntry(nbytes)
        self.nbytes += nbytes
        self._held_bytes += nbytes
        return True

    def finish(self, key: str, nbytes: int | None) -> None:
        """With None, it was not written."""
        entry = self._entries[key]
        if nbytes is not None:
            unused = entry.nbytes - min(max(nbytes, _LEAST_BYTES), entry.nbytes)
            entry.nbytes, entry.is_written = entry.nbytes - unused, True
            self.nbytes -= unused
            self._held_bytes -= unused
        self.release(key)

    def hold(self, key: str) -> None:
        entry = self._entries[key]
        if not entry.holders:
            del self._evictable[key]
            self._held_bytes += entry.nbytes
        entry.holders += 1

    def release(self, key: str) -> None:
        entry = self._entries[key]
        entry.holders -= 1
        if not entry.holders:
            self._held_bytes -= entry.nbytes
            self._evictable[key] = None
            if not entry.is_written:
                self._drop(key)

    def report_lost(self, key: str) -> None:
        if key in self._evictable:
            self._drop(key)
        elif key in self._entries:
            self._entries[key].is_written = False

    def _drop(self, key: str) -> None:
        del self._evictable[key]
        self.nbytes -= self._entries.pop(key).nbytes
        self._on_drop(key)
