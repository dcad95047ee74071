"""Pretend CUDA cards, for a machine that has none.

Values are computed on the CPU. Each storage is tagged with its card, and CUDA's rules are applied to the tags: tensors
of different devices do not mix, NumPy and CPU generators cannot reach a card, and some calls make the host wait.
Streams and events exist, but all work is done at once, so a missing wait between streams goes unnoticed. So does
whatever depends on a real kernel: rounding, speed, workspaces and unsupported dtypes.
"""

import contextlib
import os
import threading
import time
import types
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

_ABOUT_PLACEMENT = {"device", "is_cuda", "is_cpu"}
_UNAFFECTED = {"__deepcopy__", "__set__", "_parse_to", "device", "dim", "numel", "size", "untyped_storage"}
_MOVES = {"to", "cpu", "cuda", "type_as"}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "_make_subclass", "expand_as", "reshape_as", "view_as"}
_READS_A_VALUE = {
    "__bool__",
    "__contains__",
    "__float__",
    "__index__",
    "__int__",
    "allclose",
    "equal",
    "item",
    "tolist",
}
_SIZED_BY_VALUES = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}
_CHECKS_ITS_RESULT = {"linalg_cholesky", "linalg_inv", "linalg_solve"}
_WAITS = _READS_A_VALUE | _SIZED_BY_VALUES | _CHECKS_ITS_RESULT


def pretend_environment():
    """The variables with which a server's workers run on pretend cards."""
    here = Path(__file__).resolve().parent
    paths = [here / "pretend_site", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": "0,1"}


class PretendGpus:
    """The cards of one process, with a record of what was done to them."""

    def __init__(self, count=2):
        self.count = count
        self.contexts = set()
        """The cards that have been touched. On a real one that costs several hundred MiB."""
        self.streams_waited_for = []
        self.default_streams = [_Stream(self, card) for card in range(count)]
        self._thread = threading.local()
        self._may_wait = True

    @contextlib.contextmanager
    def installed(self):
        """For this thread, and for those that are started meanwhile."""
        run = threading.Thread.run

        def run_with_rules(thread):
            with _Rules(self):
                run(thread)

        with pytest.MonkeyPatch.context() as patch, _Rules(self):
            patch.setattr(threading.Thread, "run", run_with_rules)
            patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
            for name, stand_in in self._torch_cuda().items():
                patch.setattr(torch.cuda, name, stand_in)
            yield self

    def card_named(self, device=None):
        """None for the CPU. With no index it is the thread's current card, which is 0 until it is set."""
        if isinstance(device, int):
            return device
        device = torch.device("cuda" if device is None else device)
        if device.type != "cuda":
            return None
        return getattr(self._thread, "card", 0) if device.index is None else device.index

    def current_stream(self, device=None):
        card, chosen = self.card_named(device), getattr(self._thread, "stream", None)
        return chosen if chosen and chosen.card == card else self.default_streams[card]

    def wait(self, why, stream):
        if not self._may_wait:
            raise RuntimeError(f"called a synchronizing CUDA operation: {why}")
        self.streams_waited_for.append(stream)

    def _torch_cuda(self):
        gpus = self

        class Stream(_Stream):
            def __init__(self, device=None):
                super().__init__(gpus, gpus.card_named(device))

        class Event(_Event):
            def __init__(self, enable_timing=False):
                super().__init__(gpus)

        return {
            "Event": Event,
            "Stream": Stream,
            "current_device": self.card_named,
            "current_stream": self.current_stream,
            "default_stream": lambda device=None: self.default_streams[self.card_named(device)],
            "device_count": lambda: self.count,
            "empty_cache": lambda: None,
            "get_device_capability": lambda device=None: (8, 9),
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=f"pretend-{self.card_named(device)}"),
            "init": lambda: None,
            "max_memory_allocated": lambda device=None: 0,
            "reset_peak_memory_stats": lambda device=None: None,
            "set_device": self._set_device,
            "set_sync_debug_mode": lambda mode: setattr(self, "_may_wait", mode != "error"),
            "stream": self._using,
            "synchronize": lambda device=None: self.default_streams[self.card_named(device)].synchronize(),
        }

    def _set_device(self, device):
        self._thread.card = self.card_named(device)
        self.contexts.add(self._thread.card)

    @contextlib.contextmanager
    def _using(self, stream):
        before, self._thread.stream = getattr(self._thread, "stream", None), stream
        try:
            yield
        finally:
            self._thread.stream = before


class _Stream:
    def __init__(self, gpus, card):
        self.card, self.cuda_stream = card, id(self)
        self._gpus = gpus

    def synchronize(self):
        self._gpus.wait("Stream.synchronize", self)

    def query(self):
        return True

    def wait_stream(self, other):
        pass

    def record_event(self):
        (event := _Event(self._gpus)).record(self)
        return event


class _Event:
    def __init__(self, gpus):
        self._gpus = gpus

    def record(self, stream):
        self._stream, self._time = stream, time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)

    def synchronize(self):
        """Torch does not switch to the event's card for this, so the thread's own card gets a context."""
        self._gpus.contexts.add(self._gpus.card_named())
        self._gpus.streams_waited_for.append(self._stream)


class _Rules(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _ABOUT_PLACEMENT and (card := _card_of(args[0])) is not None:
                return torch.device("cuda", card) if attribute == "device" else attribute == "is_cuda"
            return function(*args, **kwargs)
        if name in _UNAFFECTED:
            return function(*args, **kwargs)
        if name in _MOVES:
            return self._move(function, name, args, kwargs)
        if name == "pin_memory":
            if _card_of(args[0]) is not None:
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        return self._compute(function, name, args, kwargs)

    def _move(self, function, name, args, kwargs):
        tensor, rest = args[0], [*args[1:], *kwargs.values()]
        source = target = _card_of(tensor)
        if name in ("cpu", "cuda"):
            target, moved = None if name == "cpu" else self._gpus.card_named(*rest[:1]), tensor
        else:
            for value in rest:
                if isinstance(value, torch.Tensor):
                    target = _card_of(value)
                elif isinstance(value, str | torch.device):
                    target = self._gpus.card_named(value)
            moved = function(*map(_on_host, args), **{key: _on_host(value) for key, value in kwargs.items()})
        if target != source:
            self._wait_for_copy(source, target, kwargs)
            if moved.untyped_storage() is tensor.untyped_storage():
                moved = moved.clone()
        self._tag(moved, target)
        return moved

    def _compute(self, function, name, args, kwargs):
        tensors = list(_tensors_in((args, tuple(kwargs.values()))))
        card = source = next((card for card in map(_card_of, tensors) if card is not None), None)
        if kwargs.get("device") is not None:
            card = self._gpus.card_named(kwargs["device"])
            kwargs = kwargs | {"device": _on_host(kwargs["device"])}
            if name in ("tensor", "as_tensor") and card != source:
                self._wait_for_copy(source, card, {})
                return self._tag(function(*args, **kwargs).clone(), card)
        elif name == "copy_":
            card = _card_of(args[0])
            self._wait_for_copy(_card_of(args[1]) if isinstance(args[1], torch.Tensor) else card, card, kwargs)
        elif card is not None and name in ("__getitem__", "__setitem__"):
            card = self._index(args[0], list(_tensors_in(args[1:2])))
        elif card is not None and name not in _MAY_MIX:
            self._check(name, tensors, card)
        if card is not None and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        result = (_addmm_and_gelu if name == "_addmm_activation" else function)(*args, **kwargs)
        if card is not None:
            given = {id(tensor.untyped_storage()) for tensor in tensors}
            for tensor in _tensors_in([result]):
                if id(tensor.untyped_storage()) not in given:
                    self._tag(tensor, card)
        return result

    def _check(self, name, tensors, card):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:{card} device type tensor to numpy")
        is_in_place = name.endswith("_") and not name.endswith("__")
        for place, tensor in enumerate(tensors):
            # A scalar on the CPU is passed to the kernel by value, unless it is the target or is joined to others.
            is_by_value = not tensor.ndim and name not in ("cat", "stack") and not (is_in_place and place == 0)
            own = _card_of(tensor)
            if own != card and tensor.numel() and not (own is None and is_by_value):
                other = "cpu" if own is None else f"cuda:{own}"
                raise RuntimeError(f"Expected all tensors to be on the same device in {name}: cuda:{card} and {other}")
        if name in _WAITS:
            self._gpus.wait(name, self._gpus.current_stream(card))

    def _index(self, indexed, indices):
        card = _card_of(indexed)
        for index in indices:
            if (own := _card_of(index)) is None:
                continue
            if own != card and index.ndim:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            if index.dtype == torch.bool or not index.ndim:
                self._gpus.wait("indexing", self._gpus.current_stream(own))
        return card

    def _wait_for_copy(self, source, target, kwargs):
        if (source is None) != (target is None) and not kwargs.get("non_blocking"):
            why, card = ("an upload", target) if source is None else ("a download", source)
            self._gpus.wait(why, self._gpus.current_stream(card))

    def _tag(self, tensor, card):
        if card is not None:
            if card >= self._gpus.count:
                raise RuntimeError("CUDA error: invalid device ordinal")
            tensor.untyped_storage().pretend_card = card
            self._gpus.contexts.add(card)
        return tensor


def _addmm_and_gelu(bias, rows, weight, use_gelu):
    """CUDA takes the tanh form of GELU here, and a CPU the exact one."""
    return torch.nn.functional.gelu(torch.addmm(bias, rows, weight), approximate="tanh")


def _card_of(tensor):
    return getattr(tensor.untyped_storage(), "pretend_card", None)


def _on_host(value):
    return "cpu" if isinstance(value, str | torch.device) and torch.device(value).type == "cuda" else value


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
