"""A worker's part in sharing a card's memory with other processes."""

import threading
from collections.abc import Callable

import torch

from stagepipe.protocol.from_worker import OutOfMemory
from stagepipe.stages.ranks import Ranks
from stagepipe.worker.ranks.leader import Leader

_LONGEST_WAIT_S = 30.0
"""A neighbour can free blocks only once the kernels that it has queued are done, which may take a whole step."""


class CardMemory:
    def __init__(self, ranks: Ranks, send: Callable[[OutOfMemory], None]) -> None:
        self._ranks = ranks
        self._send = send
        self._answered = threading.Event()

    def release(self) -> None:
        """Gives the blocks that torch has cached back to the driver, on every rank. It may wait for the card."""
        if isinstance(self._ranks, Leader):
            self._ranks.release_memory()
        torch.cuda.empty_cache()

    def ask_neighbours(self, step_limit_s: float) -> None:
        """Waits until they have released theirs, but not so long that this worker would be taken for hung."""
        self._answered.clear()
        self._send(OutOfMemory())
        self._answered.wait(min(_LONGEST_WAIT_S, step_limit_s / 4))

    def stop_waiting(self) -> None:
        self._answered.set()
