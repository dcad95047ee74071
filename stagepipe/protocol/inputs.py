"""Names a request's input files, and describes them as admission sees them."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec import Struct

T = TypeVar("T")

INPUT_FIELDS = ("image", "mask", "last_frame", "video", "extend")
"""The fields of a GenerationRequest that hold files."""
MOST_IMAGES = 16
IMAGE_NAMES = ("image", *(f"image_{number}" for number in range(2, MOST_IMAGES + 1)))
INPUT_NAMES = (*IMAGE_NAMES, *INPUT_FIELDS[1:])
"""Each file is stored with its job, and reaches stages, under one of these."""


class MediaFacts(Struct, frozen=True):
    """Describes an input file as it is shown: upright, and with square pixels."""

    width: int
    height: int
    num_frames: int | None = None
    """A picture has none."""
    fps: float | None = None
    """An array of frames has none."""
    has_sound: bool = False
    is_transparent: bool = False
    """It is only looked for where it could stand for a mask."""


InputFacts = Mapping[str, MediaFacts]
"""By the name of the file. The clip of an extension comes with an `image`, which is its last frame."""


def images_among(inputs: Mapping[str, T]) -> list[T]:
    return [inputs[name] for name in IMAGE_NAMES if name in inputs]


def as_fields(inputs: Mapping[str, bytes]) -> dict[str, object]:
    """The fields of the request that a job's files came from."""
    others: dict[str, object] = {name: data for name, data in inputs.items() if name not in IMAGE_NAMES}
    return others if "extend" in inputs else others | {"image": images_among(inputs) or None}


def param_of(name: str) -> str:
    """What an error calls the input."""
    return "input_reference" if name in IMAGE_NAMES else name
