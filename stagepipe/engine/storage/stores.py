"""Makes the stores that a config names. An extra is imported only when it is named."""

import secrets
import socket
from typing import TYPE_CHECKING

from stagepipe.config.plan import Plan
from stagepipe.config.store import S3_SCHEME, files_folder
from stagepipe.engine.storage.file_store import FileStore, FolderFileStore
from stagepipe.engine.storage.folders import Folders
from stagepipe.protocol.files import CACHE

if TYPE_CHECKING:
    from stagepipe.engine.storage.postgres_store import PostgresJobStore


def file_store_of(plan: Plan, folders: Folders) -> FileStore:
    settings = plan.config.store
    if not settings.files:
        return FolderFileStore(folders.results)
    if not settings.files.startswith(S3_SCHEME):
        return FolderFileStore(files_folder(plan))
    from stagepipe.engine.storage.s3_store import S3FileStore

    return S3FileStore(settings.files, folders.state / CACHE / "fetched", settings.redirect)


def shared_store_of(plan: Plan) -> "PostgresJobStore | None":
    """Each run is a server of a new name, so that nothing of an earlier run can pass for its own."""
    settings = plan.config.store
    if not settings.database:
        return None
    from stagepipe.engine.storage.postgres_store import PostgresJobStore

    name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
    return PostgresJobStore(settings.database, plan.served_name, name, settings.lease_s)
