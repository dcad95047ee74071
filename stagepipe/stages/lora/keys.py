"""Finds the model's layer for each key of an adapter, whichever trainer wrote it.

A key is a prefix, a layer's name and an ending. Trainers differ in all three, and some write underscores for the dots.
So names are compared with every dot made an underscore: first with the model's own, then with the family's table.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from stagepipe import schema
from stagepipe.stages.lora.files import Tensors, UnusableAdapterError

TRANSFORMER, TEXT_ENCODER = "transformer", "text_encoder"

_WRAPPERS = r"(?:(?:base_model\.model|_orig_mod)\.)*"
_PREFIXES = {
    TEXT_ENCODER: rf"{_WRAPPERS}(?:text_encoder\.|lora_te1?_|text_encoders\.clip_l\.transformer\.){_WRAPPERS}",
    "another text encoder": rf"{_WRAPPERS}(?:text_encoder_\d\.|lora_te\d_|text_encoders\.)",
    TRANSFORMER: r"(?:(?:base_model\.model|_orig_mod|transformer|unet|(?:model\.)?diffusion_model|pipe\.dit)\."
    r"|(?:lora_unet|lora_transformer|lycoris)_+)*",
}
_PEFT_NAME = r"(?:\.(?!weight$|bias$)[^.]+)?"
_ENDINGS = {
    "down": rf"lora_A{_PEFT_NAME}(?:\.weight)?|(?:lora[._]|lora_linear_layer\.)?down\.weight",
    "up": rf"lora_B{_PEFT_NAME}(?:\.weight)?|(?:lora[._]|lora_linear_layer\.)?up\.weight",
    "up_bias": rf"lora_B{_PEFT_NAME}\.bias",
    "alpha": r"(?:lora_)?alpha",
    "magnitude": rf"lora_magnitude_vector{_PEFT_NAME}(?:\.weight)?|dora_scale",
    "diff": r"diff|w_norm",
    "diff_b": r"diff_b|b_norm",
    "diff_m": r"diff_m",
    "value": r"weight|scale",
}
_ENDING = re.compile(r"\.(?:" + "|".join(f"(?P<{kind}>{ending})" for kind, ending in _ENDINGS.items()) + ")$")
_BLOCK_NUMBER = re.compile(r"(?<=_)[0-9]+(?=_)")


@dataclass(frozen=True)
class Layout:
    """Holds what a family knows about its adapters' keys, beyond the names in the model itself."""

    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """From the original model's names to Diffusers', with `#` for a block's number. A fused layer has a tuple."""
    rename: Callable[[str], str] = str
    """The same for names that no table can hold. Both have underscores for dots."""
    swapped: tuple[str, ...] = ()
    """Those of `names` whose two halves Diffusers has in the other order."""
    part: str = TRANSFORMER
    """The component whose keys these are."""
    other_part: str | None = None
    """A component that another stage adapts from the same file."""
    kohya_fusion: bool = False
    """Fused layers round as in Diffusers' reader of Kohya's FLUX files, which treats them in a way of its own."""


@dataclass
class LayerTensors:
    """Holds the tensors that a file holds for one layer, by kind: a key of `_ENDINGS`, or else the key's last word."""

    prefix: str
    name: str
    tensors: Tensors = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    """The names of the model's weights that its rows belong to, in order."""
    is_swapped: bool = False

    def __str__(self) -> str:
        return self.prefix + self.name


@dataclass
class Resolved:
    """Sorts a file's tensors by what became of them.

    Every tensor of a file is in one of these lists, unless it belongs to the layout's `other_part`.
    """

    matched: list[LayerTensors] = field(default_factory=list)
    unmatched: list[LayerTensors] = field(default_factory=list)
    repeated: list[LayerTensors] = field(default_factory=list)
    """The file has the same layer under another name too."""
    for_text_encoders: list[LayerTensors] = field(default_factory=list)


def resolve(tensors: Tensors, model: torch.nn.Module, layout: Layout) -> Resolved:
    by_part, resolved = _entries(tensors), Resolved()
    own, others = by_part.pop(layout.part, {}), by_part.pop(layout.other_part or "", {})
    if layout.part == TRANSFORMER:
        resolved.for_text_encoders = [entry for entries in by_part.values() for entry in entries.values()]
    weights = _weights_of(model)
    table = {_flat(name): (name, (ours,) if isinstance(ours, str) else ours) for name, ours in layout.names.items()}
    taken: set[tuple[str, str]] = set()
    # Where a layer is there twice, the entry that is closest to Diffusers' own spelling counts.
    for prefix, flat in sorted(own, key=lambda key: (key[1] not in weights, key[0] != f"{layout.part}.", key)):
        entry = own[prefix, flat]
        original, names = ("", [known]) if (known := layout.rename(flat)) in weights else _look_up(flat, table)
        if not names or not all(name in weights for name in names) or entry.tensors.keys() == {"alpha"}:
            resolved.unmatched.append(entry)
            continue
        entry.weights, entry.is_swapped = tuple(weights[name] for name in names), original in layout.swapped
        claims = {(weight, kind) for weight in entry.weights for kind in entry.tensors}
        if claims & taken:
            resolved.repeated.append(entry)
        else:
            resolved.matched.append(entry)
            taken |= claims
    if not resolved.matched and (not others or (own and layout.part == TRANSFORMER)):
        example = next((key for entry in resolved.unmatched for key in entry.keys.values()), None)
        hint = f": keys such as {schema.show(example)} are for another model, or in no format that this one knows"
        raise UnusableAdapterError("matches no layer of this model" + (hint if example else ""))
    return resolved


def _entries(tensors: Tensors) -> dict[str, dict[tuple[str, str], LayerTensors]]:
    """By component, and then by prefix and flat name."""
    by_part: dict[str, dict[tuple[str, str], LayerTensors]] = {}
    for key, tensor in tensors.items():
        part, prefix = next((part, found[0]) for part, start in _PREFIXES.items() if (found := re.match(start, key)))
        rest = key.removeprefix(prefix)
        if ending := _ENDING.search(rest):
            name, kind = rest[: ending.start()], str(ending.lastgroup)
        else:
            name, _, kind = rest.rpartition(".") if "." in rest else (rest, "", "value")
        if kind == "diff_m":
            name, kind = f"{name}.modulation", "diff"
        entry = by_part.setdefault(part, {}).setdefault((prefix, _flat(name)), LayerTensors(prefix, name))
        if kind in entry.keys:
            both = f"{schema.show(entry.keys[kind])} and {schema.show(key)}"
            raise UnusableAdapterError(f"holds more than one adapter: it has both {both}")
        entry.tensors[kind], entry.keys[kind] = tensor, key
    return by_part


def _weights_of(model: torch.nn.Module) -> dict[str, str]:
    """By flat name. A linear layer counts however its weight is stored."""
    names = [f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    names += [name for name, _ in model.named_parameters() if not name.endswith(".bias")]
    return {_flat(name.removesuffix(".weight")): name for name in names}


def _look_up(flat: str, table: Mapping[str, tuple[str, tuple[str, ...]]]) -> tuple[str, list[str]]:
    """The table's name for it, and the flat names of the layers that it stands for."""
    original, names = table.get(flat) or table.get(_BLOCK_NUMBER.sub("#", flat, count=1)) or ("", ())
    number = _BLOCK_NUMBER.search(flat)
    return original, [_flat(name.replace("#", number[0] if number else "")) for name in names]


def _flat(name: str) -> str:
    """It also drops what older releases of Diffusers and Transformers put into a layer's name."""
    flat = re.sub(r"^text_model_|processor_|_lora$", "", name.replace(".", "_"))
    return f"{flat}_0" if flat.endswith("to_out") else flat
