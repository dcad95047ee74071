"""Matches a file's tensors to a model's, accounts for every one, and puts them in place."""

import bisect
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from stagepipe.errors import StartupError
from stagepipe.stages.loading import key_names, quantized
from stagepipe.stages.loading.weight_files import FP8, StoredTensor

logger = logging.getLogger(__name__)

SCALE_SUFFIXES = (".scale_weight", ".weight_scale")
_READERS = 8


@dataclass(frozen=True)
class Source:
    """Says where one of the model's tensors is in the file."""

    key: str
    tensor: StoredTensor
    rows: torch.Tensor | None
    """None for all of them, in order."""
    scale: StoredTensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.rows is None else (len(self.rows), *self.tensor.shape[1:])


class MatchedWeights:
    """Presents a file's weights under a model's names. Making one reads no values, and raises unless the two agree."""

    def __init__(self, skeleton: Any, tensors: Mapping[str, StoredTensor], origin: object) -> None:
        self._origin = origin
        wanted = skeleton.state_dict(keep_vars=True)
        found, extra = _best_match(skeleton, wanted.keys(), tensors, origin)
        tied = defaultdict(list)
        for name, tensor in wanted.items():
            tied[id(tensor)].append(name)
        # A tied tensor may be stored under any of its names, or under all.
        self._sources = {
            tuple(names): next((found[name] for name in names if name in found), None) for names in tied.values()
        }
        for names, source in self._sources.items():
            if source:
                self._check(source, wanted[names[0]])
        key_names.refuse_extra_keys(extra, skeleton, origin)

    def fill(self, model: Any, dtype_of: Callable[[str], torch.dtype], but: tuple[str, ...], values: bool) -> None:
        """Give an empty model its weights; without `values`, only their shapes and dtypes, on the meta device.

        Names that start as in `but` are left empty, and the file may lack them.
        """
        absent = (name for names, source in self._sources.items() if not source for name in names)
        if missing := sorted(name for name in absent if not name.startswith(but)):
            raise StartupError(f"{self._origin} is missing {len(missing)} weights, among them {', '.join(missing[:3])}")

        def fetch(tensor: StoredTensor) -> torch.Tensor:
            return tensor.read() if values else torch.empty(tensor.stored_shape, dtype=tensor.dtype, device="meta")

        def place(names: tuple[str, ...]) -> None:
            if (source := self._sources[names]) and (kept := [name for name in names if not name.startswith(but)]):
                places = [(model.get_submodule(path), leaf) for path, _, leaf in (n.rpartition(".") for n in kept)]
                _place(places, source, fetch, dtype_of(kept[0]))

        with ThreadPoolExecutor(_READERS) as threads:  # It starts none until it is used.
            list((threads.map if values else map)(place, self._sources))

    def _check(self, source: Source, wanted: torch.Tensor) -> None:
        where, tensor, scale = f"{self._origin}: {source.key}", source.tensor, source.scale
        if wanted.is_floating_point() and not (tensor.dtype.is_floating_point or tensor.gguf_type):
            raise StartupError(f"{where} holds {tensor.dtype}; of quantised formats, only fp8 and GGUF are supported")
        if not _is_same_shape(source.shape, tuple(wanted.shape)):
            problem = f"has the shape {list(source.shape)}, but `model` needs {list(wanted.shape)}"
            raise StartupError(f"{where} {problem}; set `model` to the checkpoint that the file was made from")
        is_by_row = scale and _squeezed(scale.shape) in ((), tensor.shape[:1])
        if scale and not (is_by_row and scale.dtype.is_floating_point and tensor.gguf_type is None):
            raise StartupError(f"{where} is scaled by blocks; only a scale for each tensor or each row is supported")


def _place(
    places: list[tuple[torch.nn.Module, str]],
    source: Source,
    fetch: Callable[[StoredTensor], torch.Tensor],
    dtype: torch.dtype,
) -> None:
    """Linear and embedding layers keep quantised weights as they are. Norms and convolutions get them expanded."""
    stored, empty = source.tensor, getattr(*places[0])
    data, scale = fetch(stored), None
    if source.scale:
        ones = [1] * (data.ndim - 1)
        scale = fetch(source.scale).float().reshape(-1, *ones).expand(len(data), *ones)
    encoding: quantized.Fp8 | quantized.Gguf | None = None
    if stored.gguf_type is not None:
        encoding = quantized.Gguf(stored.gguf_type)
    elif stored.dtype in FP8:
        encoding, data = quantized.Fp8(stored.dtype), data.view(torch.int8)

    def own_rows(tensor: torch.Tensor) -> torch.Tensor:
        # A copy, so that the model does not change or crash when the file is overwritten.
        return tensor.clone() if source.rows is None else tensor[source.rows]

    has_whole_rows = source.shape == empty.shape and stored.stored_shape[:-1] == stored.shape[:-1]
    can_expand = all(type(layer) in quantized.QUANTIZED_CLASSES and leaf == "weight" for layer, leaf in places)
    if encoding and has_whole_rows and can_expand:
        packed = torch.nn.Parameter(own_rows(data), requires_grad=False)
        scale = None if scale is None else own_rows(scale)
        for layer, _ in places:
            quantized.quantize(layer, packed, scale, encoding, dtype)
        return
    if encoding:
        data = encoding.expand(data, scale, torch.float32)
    elif scale is not None:
        data = data * scale
    data = own_rows(data.reshape(stored.shape)).reshape(empty.shape)
    data = data.to(dtype if empty.is_floating_point() else empty.dtype)
    value = torch.nn.Parameter(data, requires_grad=False) if isinstance(empty, torch.nn.Parameter) else data
    for layer, leaf in places:
        setattr(layer, leaf, value)


def _best_match(
    skeleton: Any, wanted: Any, tensors: Mapping[str, StoredTensor], origin: object
) -> tuple[dict[str, Source], list[str]]:
    """The sources by the model's names, and the file's other keys, under the prefix and naming that explain most."""
    scales = {
        weight: key
        for key in tensors
        if key.endswith(SCALE_SUFFIXES) and (weight := f"{key.rpartition('.')[0]}.weight") in tensors
    }
    weights = {key: tensors[key] for key in sorted(tensors.keys() - scales.values())}
    parts = {key: found[0] for key in weights if (found := key_names.PART_OF_BUNDLE.match(key))}
    prefixes = {prefix for key in weights for prefix in key_names.prefixes_of(key)}
    candidates = (
        (prefix, {name: place for name, place in _trace(convert, weights, prefix).items() if name in wanted})
        for prefix in sorted(prefixes, reverse=True)  # Of two that explain as much, the longer comes first.
        for convert in key_names.converters_for(skeleton)
    )
    prefix, places = max(candidates, key=lambda candidate: len(candidate[1]), default=("", {}))
    if not places:
        keys = ", ".join(itertools.islice(weights, 3)) or "none"
        raise StartupError(
            f"{origin} does not hold the weights of this {type(skeleton).__name__}; its keys start {keys}"
        )

    used: Counter[str] = Counter()
    for key, rows in places.values():
        used[key] += len(rows)
    unused = [key for key, tensor in weights.items() if used[key] < _count_rows(tensor)]
    own_part = key_names.PART_OF_BUNDLE.match(prefix)
    others = {key for key in unused if own_part and key in parts and not key.startswith(own_part[0])}
    if others:
        left_out = ", ".join(sorted({f"{parts[key]}*" for key in others}))
        logger.warning("%s holds several components: %s* is used here, and not %s", origin, prefix, left_out)
    sources = {}
    for name, (key, rows) in places.items():
        is_whole = torch.equal(rows, torch.arange(_count_rows(weights[key])))
        sources[name] = Source(key, weights[key], None if is_whole else rows, tensors.get(scales.get(key, "")))
    return sources, [key.removeprefix(prefix) for key in unused if key not in others]


def _trace(
    convert: key_names.Converter, weights: Mapping[str, StoredTensor], prefix: str
) -> dict[str, tuple[str, torch.Tensor]]:
    """For each name that a converter makes, the key and the rows that it came from.

    The converter gets row numbers in place of weights. So it works from the header alone, on any quantised format,
    and whatever it drops without a word is noticed.
    """
    keys = [key for key in weights if key.startswith(prefix)]
    starts = list(itertools.accumulate((_count_rows(weights[key]) for key in keys), initial=0))
    numbered = {key.removeprefix(prefix): torch.arange(*starts[at : at + 2]) for at, key in enumerate(keys)}
    try:
        converted = convert(numbered)
    except (KeyError, IndexError, ValueError, RuntimeError):  # The file is not in the names that it expects.
        return {}
    places = {}
    for name, numbers in converted.items():
        at = bisect.bisect_right(starts, int(numbers.min())) - 1
        if numbers.ndim == 1 and int(numbers.max()) < starts[at + 1]:
            places[name] = keys[at], numbers - starts[at]
    return places


def _count_rows(tensor: StoredTensor) -> int:
    return max(tensor.shape[0], 1) if tensor.shape else 1


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _is_same_shape(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """GGUF's writers drop sizes of 1, and some fold a fifth dimension into the first."""
    is_folded = len(wanted) == 5 and stored == (math.prod(wanted[:2]), *wanted[2:])
    return is_folded or _squeezed(stored) == _squeezed(wanted)
