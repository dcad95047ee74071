"""Describes what a stage lets the runtime keep from one job for the next."""

import hashlib
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from stagepipe.protocol.request import ResolvedRequest


class CacheEntry(Struct, frozen=True, kw_only=True):
    """Declares one value that a stage can cache."""

    depends_on: tuple[str, ...]
    """Fields of the request. The weights, the settings and the job's adapters always count too."""
    max_bytes: int
    only_if: str | None = None
    """A request field. Jobs in which it is false have no such entry."""


class CacheRules(Struct, frozen=True, kw_only=True):
    """Declares all that a stage can cache."""

    entries: dict[str, CacheEntry]
    """By the name that the stage gives to `Job.cached`."""
    is_whole_output: bool = False
    """The names are payload keys, and the output holds nothing else. So a job that finds them all can skip the pool."""
    unless: str | None = None
    """A request field. If it is true, the output holds more."""


class CacheUse(Struct, frozen=True):
    """Tells a task the key of one of its cache entries."""

    name: str
    key: str
    max_bytes: int
    save: bool = False
    """Room has been set aside for this task to save it."""


def uses_of(
    rules: Mapping[str, CacheRules], fingerprint: str, request: ResolvedRequest
) -> dict[str, tuple[CacheUse, ...]]:
    """By pool. A revised prompt is not known in advance, so nothing that is made from one is kept."""

    def use(pool: str, name: str, entry: CacheEntry) -> CacheUse:
        parts = [fingerprint, pool, name, request.loras, *(request.value_of(field) for field in entry.depends_on)]
        return CacheUse(name, hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest(), entry.max_bytes)

    return {
        pool: tuple(
            use(pool, name, entry)
            for name, entry in its_rules.entries.items()
            if entry.only_if is None or request.value_of(entry.only_if)
            if not (request.enhance_prompt and "prompt" in entry.depends_on)
        )
        for pool, its_rules in rules.items()
    }
