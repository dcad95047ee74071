"""The scheduler's choices, by the names that a config gives them."""

from typing import Literal

Order = Literal["shortest_first", "fifo"]
Routing = Literal["least_loaded", "cost", "affinity"]
