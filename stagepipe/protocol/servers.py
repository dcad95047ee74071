"""Describes a server as it shows itself to operators, and to the others that share its store."""

from importlib import metadata

from msgspec import Struct

VERSION = metadata.version("stagepipe")


class ServerStatus(Struct, kw_only=True):
    """Describes one server of one model."""

    name: str
    version: str
    model: str
    weights: str | None
    """It is None until its workers have described the model."""
    last_seen: float
    alive: bool = True
    """Its lease has not lapsed."""
    ready: bool
    draining: bool
    jobs: int
    """The unfinished jobs that it holds."""
    is_this_one: bool = False
