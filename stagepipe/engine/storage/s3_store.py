"""Implements the file store in an S3 bucket. boto3 blocks, so every call runs on a thread."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config as ClientConfig
from botocore.exceptions import BotoCoreError, ClientError

from stagepipe.config.store import bucket_and_prefix
from stagepipe.engine.storage.file_store import FileStore, as_storage_error
from stagepipe.engine.storage.job_store import SharedStoreError
from stagepipe.errors import StartupError
from stagepipe.protocol.files import with_folder

T = TypeVar("T")

_THREADS = 16
_URL_LIFE_S = 600
_COPY_LIFE_S, _COPY_BYTES = 60.0, 2**30
"""A fetched copy goes this long after its last use, or sooner if together they are larger than this."""
_SHORTEST_COPY_LIFE_S = 2.0
"""It is time enough for whoever fetched it to open it."""
_CLIENT = ClientConfig(
    signature_version="s3v4",
    connect_timeout=3,
    read_timeout=20,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=_THREADS,
)
_TRANSFER = TransferConfig(use_threads=False, num_download_attempts=1)


class S3FileStore(FileStore):
    """Keeps files as objects under one prefix, and short-lived copies of those that are read in `copies`."""

    def __init__(self, url: str, copies: Path, redirect: bool = False) -> None:
        self._bucket, self._prefix = bucket_and_prefix(url)
        self._copies = copies
        self._redirect = redirect
        self._threads = ThreadPoolExecutor(_THREADS, "s3")
        self._fetching: dict[str, asyncio.Task[None]] = {}
        self._fetched: OrderedDict[str, tuple[float, int]] = OrderedDict()
        """When each copy was last asked for, and its size."""
        self._fetched_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        try:
            self._client: Any = boto3.session.Session().client("s3", config=_CLIENT)
        except (BotoCoreError, ValueError) as error:
            raise StartupError(f"store.files: the AWS settings cannot be used: {error}") from None

    async def put(self, files: Mapping[str, Path]) -> None:
        def upload(name: str, source: Path) -> None:
            self._client.upload_file(str(source), self._bucket, self._prefix + name, Config=_TRANSFER)

        await self._call_all(partial(upload, name, source) for name, source in files.items())

    async def get(self, name: str, target: Path) -> None:
        def download() -> None:
            try:
                path = str(with_folder(target))
                self._client.download_file(self._bucket, self._prefix + name, path, Config=_TRANSFER)
            except ClientError as error:
                if error.response["Error"]["Code"] not in ("404", "NoSuchKey"):
                    raise

        await self._call(download)

    async def fetch(self, name: str) -> None:
        if not self.path_of(name).exists():
            if name not in self._fetching:
                task = self._fetching[name] = asyncio.create_task(self._copy(name))
                task.add_done_callback(lambda done: done.cancelled() or done.exception())  # Its callers may have left.
            await asyncio.shield(self._fetching[name])
        self._note_use(name)

    def path_of(self, name: str) -> Path:
        return self._copies / name.replace("/", "-")

    async def signed_url(self, name: str, headers: Mapping[str, str]) -> str | None:
        if not self._redirect:
            return None
        asked = {
            "Bucket": self._bucket,
            "Key": self._prefix + name,
            "ResponseContentType": headers["Content-Type"],
            "ResponseContentDisposition": headers["Content-Disposition"],
        }
        return str(await self._call(lambda: self._client.generate_presigned_url("get_object", asked, _URL_LIFE_S)))

    async def delete(self, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            keys = [self._prefix + name]
            if name.endswith("/"):
                pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=keys[0])
                keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
            for key in keys:
                self._client.delete_object(Bucket=self._bucket, Key=key)

        names = tuple(names)
        for name in [name for name in self._fetched if name.startswith(names)]:
            self._drop_copy(name)
        await self._call_all(partial(delete, name) for name in names)

    async def check(self) -> None:
        """It lists, because that needs no right beyond those that the other calls need."""
        await self._call(lambda: self._client.list_objects_v2(Bucket=self._bucket, Prefix=f"{self._prefix}~"))

    async def _copy(self, name: str) -> None:
        try:
            await self.get(name, self.path_of(name))
            self._note_use(name)
        finally:
            del self._fetching[name]

    def _note_use(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            size = self.path_of(name).stat().st_size
            self._fetched_bytes += size - self._fetched.pop(name, (0, 0))[1]
            self._fetched[name] = asyncio.get_running_loop().time(), size
            self._drop_old_copies()

    def _drop_old_copies(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        while self._fetched:
            name, (used_at, _) = next(iter(self._fetched.items()))
            ends_at = used_at + (_SHORTEST_COPY_LIFE_S if self._fetched_bytes > _COPY_BYTES else _COPY_LIFE_S)
            if ends_at > loop.time():
                self._timer = loop.call_later(ends_at - loop.time() + 0.01, self._drop_old_copies)
                return
            self._drop_copy(name)

    def _drop_copy(self, name: str) -> None:
        self._fetched_bytes -= self._fetched.pop(name)[1]
        with contextlib.suppress(OSError):
            self.path_of(name).unlink()

    async def _call_all(self, calls: Iterable[Callable[[], None]]) -> None:
        """One after another, so that a long list leaves the other threads to downloads."""
        for call in calls:
            await self._call(call)

    async def _call(self, call: Callable[[], T]) -> T:
        with as_storage_error():
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, call)
            except (BotoCoreError, ClientError, Boto3Error) as error:
                raise SharedStoreError("store.files", error) from None
