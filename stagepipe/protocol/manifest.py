"""Describes a payload as the front process sees it: where its bytes are, never the bytes."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from stagepipe.protocol.connectors import CONNECTORS, ConnectorName

Natural = Annotated[int, Meta(ge=0)]


class TensorEntry(Struct, frozen=True, tag="tensor"):
    """Places one tensor in a payload's buffer."""

    dtype: str
    shape: tuple[Natural, ...]
    offset: Natural
    nbytes: Natural


class SequenceEntry(Struct, frozen=True, tag="sequence"):
    """Describes a list or a tuple of entries."""

    items: tuple[Entry, ...]
    is_tuple: bool


Entry = TensorEntry | SequenceEntry | bool | int | float | str | None


class Manifest(Struct, frozen=True):
    """Describes every value of a payload."""

    entries: dict[str, Entry]
    """By dotted key. Scalars stand for themselves."""
    nbytes: Natural


class PayloadRef(Struct, frozen=True, kw_only=True, tag="payload"):
    """Points to one payload, or one numbered chunk of a stream, lying in a slot of its producer's output space."""

    producer: str
    connector: ConnectorName
    slot: Natural
    handle: bytes
    """What the connector needs to find the slot."""
    manifest: Manifest
    index: Natural = 0
    last: bool = True
    address: tuple[str, int] | None = None
    """Where it can be fetched over TCP. An empty host is the front process's."""

    @property
    def outlives_producer(self) -> bool:
        return CONNECTORS[self.connector].outlives_producer
