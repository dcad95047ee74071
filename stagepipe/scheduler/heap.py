"""A priority queue whose entries can be moved and removed."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Rank = TypeVar("Rank", float, tuple[float, ...])


class KeyedHeap(Generic[Item, Rank]):
    def __init__(self) -> None:
        self._live: dict[Item, tuple[Rank, int, Item]] = {}
        self._heap: list[tuple[Rank, int, Item]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def __iter__(self) -> Iterator[Item]:
        return iter(self._live)

    def put(self, item: Item, rank: Rank) -> None:
        if (known := self._live.get(item)) and known[0] == rank:
            return
        self._live[item] = entry = (rank, next(self._order), item)
        heapq.heappush(self._heap, entry)
        self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None):
            self._compact()

    def rank_of(self, item: Item) -> Rank | None:
        return entry[0] if (entry := self._live.get(item)) else None

    def first(self) -> tuple[Item, Rank] | None:
        while self._heap:
            rank, _, item = entry = self._heap[0]
            if self._live.get(item) is entry:
                return item, rank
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
