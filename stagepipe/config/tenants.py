"""Reads and extends the tenants file, which holds each tenant's terms and the hashes of its keys."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import yaml
from msgspec import Meta, Struct
from msgspec.structs import asdict

from stagepipe import schema
from stagepipe.config.document import Document, read_text
from stagepipe.config.plan import Plan
from stagepipe.errors import ConfigError
from stagepipe.protocol.inputs import INPUT_FIELDS
from stagepipe.protocol.request import Settings
from stagepipe.protocol.tenants import Tenant, TenantName, TenantTerms

logger = logging.getLogger(__name__)

ARGUMENT_PREFIX = "extra_params."
FIELD_GROUPS = (
    ("size", "width", "height", "aspect_ratio"),
    ("num_frames", "seconds"),
    ("num_inference_steps", "sigmas"),
    ("image", "input_reference"),
    ("video", "video_reference"),
    ("webhook_url", "callback_url"),
)
"""The fields of a group set the same thing, so to deny one is to deny all."""
_DENIABLE = (*Settings.__struct_fields__, *INPUT_FIELDS, "user", "metadata", *(n for g in FIELD_GROUPS for n in g))

_KeyHash = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]


class _TenantEntry(TenantTerms, frozen=True, kw_only=True):
    """Holds one tenant as the file has it."""

    key_sha256: list[_KeyHash] | _KeyHash


class _Name(Struct):
    """Holds a tenant's name while it is checked."""

    name: TenantName


class TenantDirectory:
    """Knows the tenants and their keys, and follows changes to the file. With no file there is only the default one."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.listeners: list[Callable[[], None]] = []
        self.error: str | None = None
        """Says why the file as it is now is not in use."""
        self._stamp = self._read_stamp()
        self._by_name, self._by_hash = _read(path) if path else ({}, {})

    @classmethod
    def of(cls, plan: Plan) -> "TenantDirectory":
        return cls(tenants_file_of(plan))

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def named(self, name: str) -> Tenant:
        """One that is not in the file has no limits of its own."""
        return self._by_name.get(name) or Tenant(name=name, min_priority=None)

    def owner_of(self, key_hash: str) -> str | None:
        return self._by_hash.get(key_hash)

    def refresh(self) -> None:
        """It costs one `stat` unless the file has changed, so it is called for every request."""
        if self.path is None or (stamp := self._read_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            self._by_name, self._by_hash = _read(self.path)
        except ConfigError as error:
            self.error = str(error)
            logger.error("the tenants file cannot be used, so the last good one stays in force: %s", error)
            return
        self.error = None
        logger.info("read %d tenants from %s", len(self._by_name), self.path)
        for listener in self.listeners:
            listener()

    def _read_stamp(self) -> tuple[int, ...]:
        try:
            found = self.path.stat() if self.path else None
        except OSError:
            return ()
        return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns) if found else ()


def tenants_file_of(plan: Plan) -> Path | None:
    name = plan.config.access.tenants_file
    return plan.document.locate(name, ("access", "tenants_file")) if name else None


def add_tenant(path: Path, name: str) -> str:
    """Returns the new tenant's key. It is appended as text, so that the file keeps its comments."""
    _check_name(name, lambda problem: ConfigError(f"NAME: {problem}"))
    before = read_text(path) if path.exists() else ""
    lines = [line for line in before.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if lines and name in _read(path)[0]:
        advice = "to give it another key, make a long random one and add its SHA-256 to the tenant's key_sha256"
        raise ConfigError(f"{path} already has a tenant '{name}'; {advice}")
    key = f"sk-{secrets.token_urlsafe(32)}"
    entry = {name: {"key_sha256": [hashlib.sha256(key.encode()).hexdigest()]}}
    text = before + "\n" * (before[-1:] not in ("", "\n")) + yaml.safe_dump(entry, default_flow_style=None, width=200)
    try:
        yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # The file is in flow style, or indented.
        text = yaml.safe_dump(Document(path).data | entry, default_flow_style=None, sort_keys=False, width=200)
    try:
        path.write_text(text, encoding="utf-8")  # In place, since a container may have the file itself mounted.
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    return key


def _check_name(name: str, error: Callable[[str], ConfigError]) -> None:
    try:
        schema.parse(_Name, {"name": name})
    except schema.FieldError as problem:
        raise error(problem.problem) from None


def _read(path: Path) -> tuple[dict[str, Tenant], dict[str, str]]:
    document = Document(path, expected="a mapping from each tenant's name to its keys; write {} for none")
    by_name: dict[str, Tenant] = {}
    by_hash: dict[str, str] = {}
    for name, fields in document.data.items():
        _check_name(name, lambda problem: document.error((name,), problem))  # noqa: B023 - it is called at once
        try:
            terms = asdict(schema.parse(_TenantEntry, fields, (name,)))
        except schema.FieldError as error:
            # What stands in place of a hash, or of a whole entry, may well be the key itself.
            is_secret = "key_sha256" in error.path or len(error.path) == 1
            problem = "expected key_sha256, a list of SHA-256 hashes in hex" if is_secret else error.problem
            raise document.error(error.path, problem) from None
        hashes = terms.pop("key_sha256")
        for key_hash in [hashes] if isinstance(hashes, str) else hashes:
            if (owner := by_hash.setdefault(key_hash.lower(), name)) != name:
                raise document.error((name, "key_sha256"), f"'{owner}' has the same key")
        for field in terms["deny"]:
            if field not in _DENIABLE and not field.startswith(ARGUMENT_PREFIX):
                problem = f"{schema.show(field)} is no request field; {schema.suggest(field, _DENIABLE)}"
                raise document.error((name, "deny"), problem)
        by_name[name] = Tenant(name=name, **terms)
    return by_name, by_hash
