"""Implements a priority queue whose entries can be moved and removed."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Key = TypeVar("Key", float, tuple[float, ...])


class KeyedHeap(Generic[Item, Key]):
    """Orders items by a key, the lowest first."""

    def __init__(self) -> None:
        self._live: dict[Item, tuple[Key, int, Item]] = {}
        self._heap: list[tuple[Key, int, Item]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def __iter__(self) -> Iterator[Item]:
        return iter(self._live)

    def put(self, item: Item, key: Key) -> None:
        if (known := self._live.get(item)) and known[0] == key:
            return
        self._live[item] = entry = (key, next(self._order), item)
        heapq.heappush(self._heap, entry)
        self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None):
            self._compact()

    def key_of(self, item: Item) -> Key | None:
        return entry[0] if (entry := self._live.get(item)) else None

    def first(self) -> tuple[Item, Key] | None:
        while self._heap:
            key, _, item = entry = self._heap[0]
            if self._live.get(item) is entry:
                return item, key
            heapq.heappop(self._heap)
        return None

    def nth(self, index: int) -> Item | None:
        if index >= len(self._live):
            return None
        passed = [heapq.heappop(self._heap) for _ in range(index) if self.first()]
        found = self.first()
        for entry in passed:
            heapq.heappush(self._heap, entry)
        return found[0] if found else None

    def _compact(self) -> None:
        """Outdated entries stay in the heap until they outnumber the live ones."""
        if len(self._heap) > 2 * len(self._live) + 16:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)
