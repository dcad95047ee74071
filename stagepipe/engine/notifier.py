"""Lets coroutines wait for a condition without polling, and without a buffer that could grow."""

import asyncio
import contextlib
from collections.abc import Callable


class Notifier:
    """Wakes every coroutine that waits on it, so that each can test its condition again."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait_for_next(self) -> None:
        self._event = self._event or asyncio.Event()
        await self._event.wait()

    async def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        if timeout_s is None:
            while not condition():
                await self.wait_for_next()
            return True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.wait_until(condition)
        return bool(condition())
