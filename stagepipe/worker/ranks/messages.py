"""Defines what rank 0 and a follower say over their private socket. Tensors go through torch.distributed instead.

An idle follower therefore waits on a socket, and not in a collective, which would spin a GPU and time out.
"""

from msgspec import Struct

from stagepipe.protocol.manifest import Manifest
from stagepipe.protocol.to_worker import PoolSettings


class RankMessage(Struct, frozen=True, tag=True):
    """Tags each message with its class's name."""


class LoadRank(RankMessage, frozen=True):
    """Build and load the stages with these settings."""

    pool: PoolSettings


class Reserve(RankMessage, frozen=True):
    """Make room for these values. Running out of memory now is harmless, as no rank waits in a collective yet."""

    manifest: Manifest


class Call(RankMessage, frozen=True):
    """Take the values from a broadcast and call the function with them."""

    function: str
    keep_as: int | None = None


class EndCall(RankMessage, frozen=True):
    """Let go of the values and the result."""

    send_result: bool


class DropShared(RankMessage, frozen=True):
    """Let go of the object that was shared under this key."""

    key: int


class ReleaseRankMemory(RankMessage, frozen=True):
    """Give the card back the blocks that are only cached."""


Order = LoadRank | Reserve | Call | EndCall | DropShared | ReleaseRankMemory


class RankReport(Struct, frozen=True, kw_only=True):
    """Answers LoadRank, Reserve and Call."""

    failure: str | None = None
    is_out_of_memory: bool = False
    trace: str = ""
    result: Manifest | None = None
    exchanges: int = 0
    """The collectives that the rank has entered in all, with those that split a pass with it."""
