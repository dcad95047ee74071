"""Reads an adapter's files: its tensors, and the settings of its training that decide its strength."""

import json
import logging
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import safetensors
import torch

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")

Tensors = dict[str, torch.Tensor]
T = TypeVar("T")

_log = logging.getLogger(__name__)


class UnusableAdapterError(Exception):
    """An adapter cannot be used.

    The message goes on from the adapter's name. It names no path, because clients read it.
    """


class Training(msgspec.Struct):
    """Holds the part of PEFT's config that sets an adapter's strength."""

    lora_alpha: float | None = None
    alpha: float | None = None
    """LoKr's name for `lora_alpha`."""
    r: int | None = None
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, int] | None = None
    use_rslora: bool = False
    init_lora_weights: Any = True

    def alpha_of(self, *names: str) -> float | None:
        return _by_pattern(self.alpha_pattern, names, self.alpha if self.lora_alpha is None else self.lora_alpha)

    def rank_of(self, *names: str) -> int | None:
        return _by_pattern(self.rank_pattern, names, self.r)


def sources(path: Path) -> list[Path]:
    """The weights and, in a PEFT folder, the config. A config among several adapters is only `adapter_model`'s."""
    config = path.with_name(PEFT_CONFIG)
    is_peft = config.exists() and (path.name == PEFT_WEIGHTS or list(path.parent.glob("[!.]*.safetensors")) == [path])
    return [path, config] if is_peft else [path]


def read(path: Path, part: str) -> tuple[Tensors, Training]:
    """Diffusers saves the settings in the file's header, each under its `part`. PEFT saves them beside the file."""
    try:
        with safetensors.safe_open(path, "pt") as opened:
            # They are copied, since the file is mapped and may be overwritten while they are in use.
            tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            header = (opened.metadata() or {}).get("lora_adapter_metadata")
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        _log.warning("cannot read %s: %s", path, error)
        raise UnusableAdapterError("cannot be read as a safetensors file") from None
    configs = sources(path)[1:]
    try:
        saved = dict(json.loads(header or (configs[0].read_bytes() if configs else "{}")))
        training = msgspec.convert({key.removeprefix(f"{part}."): value for key, value in saved.items()}, Training)
        training.alpha_of(""), training.rank_of("")  # A malformed pattern raises here.
    except (OSError, ValueError, TypeError, re.error) as error:
        where = "settings in its header" if header else PEFT_CONFIG
        cause = error.strerror if isinstance(error, OSError) else error
        raise UnusableAdapterError(f"cannot be read: the {where}: {cause}") from None
    if str(training.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
        raise UnusableAdapterError(
            f"was trained on weights that init_lora_weights={training.init_lora_weights} changed; "
            "have PEFT convert it to a plain LoRA"
        )
    return tensors, training


def _by_pattern(patterns: dict[str, T] | None, names: tuple[str, ...], default: T | None) -> T | None:
    """As in PEFT, a pattern is a regular expression for the end of a layer's name, and the first that fits counts."""
    found = [
        value
        for pattern, value in (patterns or {}).items()
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
    ]
    return found[0] if found else default
