"""Puts files into JSON as base64 while it is being sent, so that a large result is never in memory."""

import asyncio
import base64
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

import msgspec

_PIECE_BYTES = 3 * 2**17  # A multiple of 3, so that the pieces' base64 can be joined.


class Base64Json:
    """Encodes one JSON body, with the files that were added to it."""

    def __init__(self) -> None:
        self._mark = secrets.token_hex(16)
        self._files: list[BinaryIO] = []

    def add(self, path: Path) -> str:
        """Text that stands for the file. It is opened now, so it may be deleted before it is sent."""
        self._files.append(path.open("rb"))
        return f"{self._mark}{len(self._files) - 1}."

    async def encode(self, body: object) -> AsyncIterator[bytes]:
        with contextlib.ExitStack() as opened:
            files = [opened.enter_context(file) for file in self._files]
            first, *rest = re.split(rf"{self._mark}([0-9]+)\.".encode(), msgspec.json.encode(body))
            yield first
            for number, text in zip(rest[::2], rest[1::2], strict=True):
                while piece := await asyncio.to_thread(files[int(number)].read, _PIECE_BYTES):
                    yield base64.b64encode(piece)
                yield text
