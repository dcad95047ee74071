"""Works out which GPUs there are and which replica goes where, without importing torch."""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import loky

_NO_CARDS = "none is (`stagepipe check --gpus N` plans for cards that are not here)"
_PRINT_UUIDS = """
import torch
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index).uuid)
"""


@dataclass(frozen=True)
class Gpu:
    """Describes a visible GPU. Its place in the list of visible cards is the N of `cuda:N`."""

    physical: str
    uuid: str | None = None
    name: str | None = None
    memory_mib: int | None = None
    is_planned: bool = False
    """It is on a host that the config is meant for, and not here."""
    reserved_mib: int = 0
    """The part of `memory_mib` that the driver keeps for itself."""

    @property
    def present(self) -> bool:
        return self.uuid is not None


def visible_cards() -> list[Gpu]:
    """The cards that CUDA will show a worker. `CUDA_VISIBLE_DEVICES` is taken at its word where no driver answers."""
    installed = _installed_cards()
    is_reordered = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID"
    if is_reordered and len({card.name for card in installed}) > 1 and (listed := _as_cuda_lists_them(installed)):
        return listed
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return installed
    cards = []
    for entry in map(str.strip, wanted.split(",")):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry):
            break  # CUDA also stops at the first entry that names nothing.
        known = next((c for c in installed if entry == c.physical or (c.uuid or "").startswith(entry)), None)
        if installed and entry.startswith("MIG-"):
            known = Gpu(entry, uuid=entry)
        if installed and known is None:
            break
        cards.append(known or Gpu(entry))
    return cards


def planned_cards(count: int, gigabytes: float | None) -> list[Gpu]:
    mebibytes = max(round(gigabytes * 2**10), 1) if gigabytes else None
    return [Gpu(str(index), memory_mib=mebibytes, is_planned=True) for index in range(count)]


def why_no_gpu(cards: Sequence[Gpu]) -> str | None:
    if any(card.is_planned for card in cards):
        return None
    if not any(card.present for card in cards):
        return "no GPU is visible"
    return "this build of torch has no CUDA support" if metadata.version("torch").endswith("+cpu") else None


def listed_devices(given: str | int | Sequence[str | int], ranks: int) -> list[str]:
    """One entry for each replica. `0,1` is a list, and a range such as `cuda:0-7` is all the cards that they take."""
    entries = []
    for text in [given] if isinstance(given, str | int) else given:
        for entry in map(str.strip, str(text).split(",")):
            if not (found := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})\s*-\s*(?:cuda:)?([0-9]{1,4})", entry)):
                entries.append(entry)
                continue
            indices = range(int(found[1]), int(found[2]) + 1)
            if not indices:
                raise ValueError(f"{entry} is no range of cards; write the lower number first")
            if len(indices) % ranks:
                raise ValueError(f"{entry} is {len(indices)} cards, but each replica takes {ranks} in a row")
            entries += [f"cuda:{index}" for index in indices[::ranks]]
    return entries


def resolve_device(entry: str, cards: Sequence[Gpu]) -> str:
    """`cpu` or `cuda:N` for a config entry, or ValueError."""
    if entry == "cpu":
        return entry
    if match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", entry):
        found = [index for index in range(len(cards)) if index == int(match[1] or 0)]
    elif re.fullmatch(r"(cuda:)?(GPU|MIG)-\S+", entry):
        uuid = entry.removeprefix("cuda:")
        found = [index for index, card in enumerate(cards) if (card.uuid or card.physical).startswith(uuid)]
    else:
        raise ValueError(f"expected 'cpu', 'cuda:N' or a GPU's UUID, got {entry!r}")
    if len(found) != 1:
        listed = ", ".join(f"cuda:{index} (physical card {card.physical})" for index, card in enumerate(cards))
        raise ValueError(f"{entry} does not name one visible GPU; " + (f"there are {listed}" if cards else _NO_CARDS))
    return f"cuda:{found[0]}"


def span(first: str, ranks: int) -> list[str]:
    """The device of each rank of a replica that is placed on `first`."""
    if not first.startswith("cuda:"):
        return [first] * ranks
    return [f"cuda:{int(first.removeprefix('cuda:')) + rank}" for rank in range(ranks)]


def least_used(gpus: Sequence[str], ranks: int, load: Counter[str]) -> str | None:
    """The first of that many cards in a row."""
    fitting = [gpu for gpu in gpus if set(span(gpu, ranks)) <= set(gpus)]
    return min(fitting, key=lambda gpu: sum(load[card] for card in span(gpu, ranks)), default=None)


def spread(
    replicas: Sequence[int], ranks: Sequence[int], main: Sequence[int], gpus: Sequence[str], taken: Sequence[str]
) -> list[list[str]]:
    """Devices for each pool. The `main` pools choose first, and the others keep off their cards if they can."""
    load = Counter(taken)

    def take(pool: int, candidates: Sequence[str]) -> str:
        gpu = least_used(candidates, ranks[pool], load) or least_used(gpus, ranks[pool], load)
        assert gpu is not None
        load.update(span(gpu, ranks[pool]))
        return gpu

    own = {pool: [take(pool, gpus) for _ in range(replicas[pool])] for pool in main}
    owned = {card for pool, firsts in own.items() for first in firsts for card in span(first, ranks[pool])}
    others = [gpu for gpu in gpus if gpu not in owned]
    return [own.get(pool) or [take(pool, others) for _ in range(count)] for pool, count in enumerate(replicas)]


def default_threads() -> int:
    """Half the cores, since stages overlap. It ignores the replica count: thread counts can change rounding."""
    return min(max(loky.cpu_count() // 2, 1), 16)  # Unlike os.cpu_count, it heeds a container's quota.


def _as_cuda_lists_them(installed: Sequence[Gpu]) -> list[Gpu]:
    """Only CUDA knows which of unlike cards it takes for the fastest, so torch is asked in a process of its own."""
    uuids = subprocess.run([sys.executable, "-P", "-c", _PRINT_UUIDS], capture_output=True, text=True).stdout.split()
    by_uuid = {card.uuid: card for card in installed}
    return [by_uuid.get(f"GPU-{uuid}") or Gpu(uuid, uuid) for uuid in uuids]


def _installed_cards() -> list[Gpu]:
    # An old driver fails the whole query for a field that it lacks, so the reserve is asked for by itself.
    cards = _ask_driver("index", "uuid", "name", "memory.total")
    reserves = {
        index: mib for index, mib in (_ask_driver("index", "memory.reserved") if cards else ()) if mib.isdigit()
    }
    return [
        Gpu(index, uuid, name, int(memory) if memory.isdigit() else None, reserved_mib=int(reserves.get(index, 0)))
        for index, uuid, name, memory in cards
    ]


def _ask_driver(*fields: str) -> list[list[str]]:
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    return [row for row in rows if len(row) == len(fields)]
