"""Describes this host. Whatever needs torch is asked of a child process, which leaves no context on a card."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec

from stagepipe.config import devices
from stagepipe.engine import describe_exit
from stagepipe.errors import StagepipeError
from stagepipe.selftest.report import GpuInfo, Host

T = TypeVar("T")

_PACKAGES = (
    *("stagepipe", "torch", "diffusers", "transformers", "accelerate", "huggingface-hub", "safetensors", "numpy"),
    *("av", "pillow", "aiohttp", "pyzmq", "msgspec", "gguf", "triton", "flash-attn", "sageattention", "xformers"),
)


def describe_host() -> Host:
    return Host(
        system=platform.platform(),
        cores=os.cpu_count() or 1,
        driver=_driver_version(),
        cards=[GpuInfo(card.name, card.memory_mib) for card in devices.visible_cards() if card.present],
        versions={"python": platform.python_version()} | {name: _installed_version(name) for name in _PACKAGES},
        torch=None,
    )


def ask_torch(question: str, answer_type: type[T], argument: object = None, env: dict[str, str] | None = None) -> T:
    """Calls a function of `stagepipe.selftest.child` in a new process, and waits for that process to end."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        done = subprocess.run(
            [sys.executable, "-P", "-m", "stagepipe.selftest.child", question, answer],
            input=msgspec.msgpack.encode(argument),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | (env or {}),
        )
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip()
            print(log, file=sys.stderr)
            raise StagepipeError(f"its process {describe_exit(done.returncode)}: {log[-500:]}")
        return msgspec.msgpack.decode(answer.read_bytes(), type=answer_type)


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(listing.split()), None)
