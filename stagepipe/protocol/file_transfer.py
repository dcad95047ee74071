"""Defines how a worker on another host reads and writes the front process's files, one piece at a time.

A name is an area and a path within it, such as `checkpoints/JOB.denoiser`.
"""

from msgspec import Struct

from stagepipe.protocol.manifest import Natural


class GetFile(Struct, frozen=True, tag=True):
    """Asks for one piece of a file. A folder reads as the names in it, a line each."""

    name: str
    offset: Natural


class PutFile(Struct, frozen=True, tag=True):
    """Writes one piece of a file. Pieces come in order. Outside the work area, the file appears whole with the last."""

    name: str
    offset: Natural
    data: bytes
    last: bool


class FileReply(Struct, frozen=True, kw_only=True):
    """Answers GetFile or PutFile."""

    data: bytes = b""
    last: bool = True
    errno: int = 0


FileRequest = GetFile | PutFile
