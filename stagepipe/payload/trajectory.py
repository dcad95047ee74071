"""Keeps a job's per-step tensors on disk. Each is a file of its own, so a step that is repeated just replaces it."""

import json
import os
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from stagepipe.errors import PayloadError, StorageError

_LENGTH = struct.Struct("<Q")
_COPY_BYTES = 2**20


class Trajectory:
    """Records one job's tensors in a folder, and joins them into one file at the end."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_of(self, name: str, index: int) -> Path:
        return self.folder / f"{name}.{index}"

    def record(self, name: str, index: int, tensor: torch.Tensor) -> None:
        """It is on disk when this returns, so no checkpoint can be ahead of it."""
        path = self.path_of(name, index)
        partial = path.with_name(f".{os.getpid()}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(safetensors.torch.save({name: tensor.detach().cpu().contiguous()}))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise StorageError(f"cannot write the trajectory: {error.strerror}") from None

    def recorded(self, name: str, index: int) -> torch.Tensor:
        return safetensors.torch.load(self.path_of(name, index).read_bytes())[name]

    def write_to(self, target: Path) -> int:
        """One safetensors file, with each name's tensors stacked by index. Returns its size.

        It is put together by hand because the library can only write what is all in memory at once.
        """
        indices: dict[str, list[int]] = defaultdict(list)
        for path in self.folder.glob("[!.]*"):
            indices[path.stem].append(int(path.suffix[1:]))
        if not indices:
            raise PayloadError("the trajectory's steps are missing from the state folder")
        header, end = {}, 0
        for name, found in sorted(indices.items()):
            if sorted(found) != list(range(len(found))):
                raise PayloadError(f"some steps of '{name}' are missing from the trajectory")
            with self.path_of(name, 0).open("rb") as first:
                entry = _read_header(first)[name]
            start, end = end, end + len(found) * entry["data_offsets"][1]
            header[name] = {
                "dtype": entry["dtype"],
                "shape": [len(found), *entry["shape"]],
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with target.open("wb") as file:
            file.write(_LENGTH.pack(len(text)) + text)
            for name in header:
                for index in range(len(indices[name])):
                    with self.path_of(name, index).open("rb") as part:
                        _read_header(part)
                        while data := part.read(_COPY_BYTES):
                            file.write(data)
            return file.tell()


def _read_header(file: BinaryIO) -> Any:
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    return json.loads(file.read(length))
