"""Checks the keys under `store`. A message never quotes the database's URL, which may hold a password."""

import importlib.util
from pathlib import Path

from stagepipe.config.plan import Plan

S3_SCHEME = "s3://"
_POSTGRES_SCHEMES = ("postgresql://", "postgres://")


def check_store(plan: Plan) -> None:
    store = plan.config.store
    if store.database:
        if not store.database.startswith(_POSTGRES_SCHEMES):
            raise plan.document.error(("store", "database"), "expected a postgresql:// URL")
        if not store.files:
            raise plan.document.error(("store", "database"), "servers that share jobs must share store.files too")
        _require_extra(plan, "database", "postgres", "psycopg", "psycopg_pool")
    if is_s3 := (store.files or "").startswith(S3_SCHEME):
        if not bucket_and_prefix(store.files or "")[0]:
            raise plan.document.error(("store", "files"), "expected s3://BUCKET/PREFIX, or a folder")
        _require_extra(plan, "files", "s3", "boto3")
    elif store.files and not files_folder(plan).is_dir():
        raise plan.document.error(("store", "files"), "expected s3://BUCKET/PREFIX, or a folder")
    if store.redirect and not is_s3:
        raise plan.document.error(("store", "redirect"), "only files in S3 have URLs of their own")


def bucket_and_prefix(url: str) -> tuple[str, str]:
    bucket, _, prefix = url.removeprefix(S3_SCHEME).partition("/")
    return bucket, f"{prefix.strip('/')}/".lstrip("/")


def files_folder(plan: Plan) -> Path:
    """It must exist, so that a volume that is not mounted is not replaced by a folder on the host's own disk."""
    return plan.document.locate(plan.config.store.files or "", ("store", "files"))


def _require_extra(plan: Plan, key: str, extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise plan.document.error(("store", key), f"it needs stagepipe's `{extra}` extra, which is not installed")
