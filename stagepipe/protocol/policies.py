"""Lists the scheduler's choices, by the names that a config gives them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stagepipe.protocol.request import Seconds

MAX_REPLICAS = 1024

Order = Literal["shortest_first", "fifo"]
Routing = Literal["least_loaded", "cost", "affinity"]


class Autoscale(Struct, frozen=True, kw_only=True):
    """Holds a pool's autoscaling rule."""

    min: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] = 1
    max: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)]
    target_wait_s: Seconds = 10.0
    scale_down_s: Annotated[float, Meta(ge=1, le=86400)] = 300.0
