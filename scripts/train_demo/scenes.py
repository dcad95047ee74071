"""The training data: one shape that crosses a dark frame, and the words for it."""

import itertools
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

FRAMES, SIDE = 17, 64
SPEED = 2  # Pixels a frame.
BACKGROUND = (16, 16, 24)
COLOURS = {
    "red": (235, 50, 50),
    "green": (50, 215, 70),
    "blue": (50, 100, 245),
    "yellow": (245, 225, 50),
    "purple": (175, 65, 235),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SUBJECTS = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))

PROMPT = "a {} {} moving {}"
REWORDINGS = [
    f"{article} {{}} {{}} {verb} {{}}"
    for article in ("a", "the", "")
    for verb in ("moving", "moves", "going", "sliding", "moving to the", "going to the", "")
]


class Scene(NamedTuple):
    colour: str
    shape: str
    direction: str
    radius: float
    x: float
    y: float
    """With `x`, the shape's centre in the first frame."""

    @classmethod
    def random(cls, rng: Random) -> "Scene":
        """The shape stays inside the frame for the whole clip."""
        colour, shape, direction = rng.choice(SUBJECTS)
        radius = rng.uniform(10, 11)
        travels = [sign * SPEED * (FRAMES - 1) for sign in DIRECTIONS[direction]]
        x, y = (rng.uniform(radius - min(travel, 0), SIDE - radius - max(travel, 0)) for travel in travels)
        return cls(colour, shape, direction, radius, x, y)

    def cropped(self, frames: int, side: int, rng: Random) -> "Scene":
        """The same motion as seen through a window of `side` pixels, placed near the middle of the shape's path."""
        if side == SIDE:
            return self
        halfway = SPEED * (frames - 1) / 2
        x, y = (side * rng.uniform(0.25, 0.75) - sign * halfway for sign in DIRECTIONS[self.direction])
        return self._replace(x=x, y=y)

    def prompt(self, rng: Random) -> str:
        """A tenth are empty, which is what guidance steers away from."""
        wording = rng.choices(["", rng.choice(REWORDINGS), PROMPT], weights=[10, 45, 45])[0]
        return wording.format(self.colour, self.shape, self.direction)

    def distance(self, times: Tensor, pixels: Tensor) -> Tensor:
        """From each pixel to the shape's outline, negative inside: (time, row, column)."""
        right, down = DIRECTIONS[self.direction]
        moved = SPEED * times[:, None, None]
        x, y = pixels - (self.x + right * moved), pixels[:, None] - (self.y + down * moved)
        if self.shape == "circle":
            return torch.hypot(x, y) - self.radius
        if self.shape == "square":
            return torch.maximum(x.abs(), y.abs()) - self.radius
        return torch.maximum(y - self.radius, (2 * x.abs() - y - self.radius) / 5**0.5)


def draw(scenes: list[Scene], frames: int = FRAMES, side: int = SIDE) -> tuple[Tensor, Tensor]:
    """Antialiased clips in [-1, 1] as (clip, time, row, column, RGB), and a mask of the pixels near the shape."""
    times, pixels = torch.arange(frames), torch.arange(side) + 0.5
    distance = torch.stack([scene.distance(times, pixels) for scene in scenes])[..., None]
    colours = torch.tensor([COLOURS[scene.colour] for scene in scenes]).view(-1, 1, 1, 1, 3) / 127.5 - 1
    background = torch.tensor(BACKGROUND) / 127.5 - 1
    return background + (0.5 - distance).clamp(0, 1) * (colours - background), distance < 3


def latents_near(scene: Scene) -> Tensor:
    """Which latents lie near the shape. Each stands for 8x8 pixels, and after the first for four frames."""
    times = (torch.arange(0, FRAMES, 4) - 1.5).clamp(min=0)
    return scene.distance(times, torch.arange(4, SIDE, 8)) < 6
