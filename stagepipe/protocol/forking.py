"""Defines what the local launcher tells the fork server and each worker that it starts."""

from msgspec import Struct


class ForkServerArgs(Struct, frozen=True, kw_only=True):
    """Says what a fork server imports ahead of its workers."""

    run_folder: str
    may_fork: bool
    """Without it nothing is imported, and every worker is a new interpreter."""
    modules: list[str]
    model: str | None
    revision: str | None
    log_level: str
    log_format: str


class LocalWorkerArgs(Struct, frozen=True):
    """Gives a local worker what it needs to join."""

    id: str
    stage: str
    device: str
    control_socket: str
    log_level: str
    log_format: str
