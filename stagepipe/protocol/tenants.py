"""Defines a tenant: a group of callers who own their jobs, and share one weight and one set of limits."""

from typing import Annotated

from msgspec import Meta, Struct

from stagepipe.protocol.request import Count

DEFAULT_TENANT = "default"
"""It owns the jobs of the API key, of callers who need no key, and of releases that had no tenants."""

TenantName = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}\Z",
        extra={"expected": "a letter or digit followed by up to 63 letters, digits, '_', '.', '@' and '-'"},
    ),
]


class TenantTerms(Struct, frozen=True, kw_only=True):
    """Holds what a tenant may have."""

    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0
    max_queued_jobs: Count | None = None
    max_running_jobs: Count | None = None
    min_priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = 0
    deny: list[str] = []


class Tenant(TenantTerms, frozen=True, kw_only=True):
    """Gives a tenant's terms with its name."""

    name: str


class UsageTotals(Struct):
    """Adds up ended jobs."""

    jobs: int = 0
    frames: int = 0
    device_seconds: float = 0.0

    def __add__(self, other: "UsageTotals") -> "UsageTotals":
        seconds = round(self.device_seconds + other.device_seconds, 6)
        return UsageTotals(self.jobs + other.jobs, self.frames + other.frames, seconds)
