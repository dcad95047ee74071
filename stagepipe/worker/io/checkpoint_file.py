"""Implements the checkpoint format: a fixed prefix, a msgpack header, then the tensors' bytes as the manifest lays them
out.
"""

import os
import struct
import zlib
from pathlib import Path

import msgspec
import torch

from stagepipe.errors import StagepipeError
from stagepipe.protocol.files import with_folder
from stagepipe.protocol.manifest import Manifest

_MAGIC = b"STAGEPIPE-CKPT"
_VERSION = 1
_PREFIX = struct.Struct("<14sHQI")
"""Magic, version, header length, and the CRC-32 of all that follows."""


class BadCheckpointError(StagepipeError):
    """The file is damaged, or is not for this job."""


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """Says which job and step a checkpoint is of, and how its tensors lie."""

    fingerprint: str
    job: str
    stage_index: int = msgspec.field(name="link")
    step: int
    warnings: tuple[str, ...]
    manifest: Manifest
    state_fields: str | None = None
    """The names of the fields of the stages' states. It is None where it does not matter, or was not recorded."""


def write(path: Path, partial: Path, header: Header, body: torch.Tensor, sync: bool = True) -> None:
    """A reader sees the old checkpoint or the new one, never a part."""
    encoded, data = msgspec.msgpack.encode(header), body.numpy().data
    try:
        with with_folder(partial).open("wb") as file:
            file.write(_PREFIX.pack(_MAGIC, _VERSION, len(encoded), zlib.crc32(data, zlib.crc32(encoded))))
            file.write(encoded)
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(with_folder(path))
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[Header, torch.Tensor]:
    with path.open("rb") as file:
        rest = os.fstat(file.fileno()).st_size - _PREFIX.size
        if rest < 0:
            raise BadCheckpointError("it is truncated")
        magic, version, header_bytes, checksum = _PREFIX.unpack(file.read(_PREFIX.size))
        if (magic, version) != (_MAGIC, _VERSION) or header_bytes > rest:
            raise BadCheckpointError(f"it is not a whole version {_VERSION} checkpoint")
        encoded = file.read(header_bytes)
        body = torch.empty(rest - header_bytes, dtype=torch.uint8)
        file.readinto(body.numpy().data)
    if zlib.crc32(body.numpy().data, zlib.crc32(encoded)) != checksum:
        raise BadCheckpointError("its checksum is wrong")
    try:
        return msgspec.msgpack.decode(encoded, type=Header), body
    except msgspec.DecodeError as error:
        raise BadCheckpointError(f"its header cannot be read: {error}") from None
