"""A priority queue whose entries can be moved and removed."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Rank = TypeVar("Rank", float, tuple[int, int])


class KeyedHeap(Generic[Item, Rank]):
    def __init__(self) -> None:
        self._live: dict[Item, tuple[Rank, int, Item]] = {}
        self._heap: list[tuple[Rank, int, Item]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def put(self, item: Item, rank: Rank) -> None:
        self._live[item] = entry = (rank, next(self._order), item)
        heapq.heappush(self._heap, entry)
        self._compact()

    def discard(self, item: Item) -> None:
        if self._live.pop(item, None):
            self._compact()

    def first(self) -> tuple[Item, Rank] | None:
        while self._heap:
            rank, _, item = entry = self._heap[0]
            if self._live.get(item) is entry:
                return item, rank
            heapq.heappop(self._heap)
        return None

    def _compact(self) -> None:
        """Outdated entries stay in the heap until they outnumber the live ones."""
        if len(self._heap) > 2 * len(self._live) + 16:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)
