"""Defines the self-test's findings.

Users paste them into bug reports, so fields are only ever added within a version.
"""

import os
import re
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

REPORT_VERSION = 1
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""Shorter values are switches, such as TOKENIZERS_PARALLELISM=false."""


class Check(Struct):
    """Gives the outcome of one check."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    figures: dict[str, float | None] = {}


class GpuInfo(Struct):
    """Describes one card."""

    name: str | None
    memory_mib: int | None


class TorchInfo(Struct):
    """Describes the installed torch."""

    version: str
    cuda: str | None
    cudnn: int | None
    cpu: str
    """The instruction set that torch's kernels use."""
    cpu_has_bfloat16: bool
    capabilities: list[str]
    """The compute capability of each card that torch can use."""
    tf32_convolutions: bool
    tf32_matmul: bool


class Host(Struct):
    """Describes this machine."""

    system: str
    cores: int
    driver: str | None
    cards: list[GpuInfo]
    versions: dict[str, str | None]
    torch: TorchInfo | None


class PoolSummary(Struct):
    """Describes one pool that was tested."""

    name: str
    uses: tuple[str, ...]
    device: str
    options: list[str]
    """Only the names, because the values of a user's own stage may be secret."""


class SelfTestReport(Struct, kw_only=True):
    """Holds all the findings."""

    version: int = REPORT_VERSION
    passed: bool = False
    host: Host
    model: str
    pools: list[PoolSummary]
    dtypes: dict[str, str] = {}
    """Of each component, in `numerics: reference`."""
    attention: str | None = None
    job: dict[str, object] = {}
    checks: list[Check] = []

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


def redact(text: str) -> str:
    """Removes the environment's secrets, the credentials in URLs and the home folder from an error's text."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), f"${name}")
    text = re.sub(r"(?<=://)[^/\s]+@", "", text)
    return text.replace(f"{Path.home()}/", "~/")
