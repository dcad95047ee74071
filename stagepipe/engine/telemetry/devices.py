"""Shows which workers are on which device, and how much of its memory they have used."""

import os
from collections.abc import Sequence

from msgspec import Struct

from stagepipe.engine.telemetry.snapshot import Snapshot


class DeviceWorker(Struct, kw_only=True):
    """Describes one worker's use of a device."""

    model: str
    stage: str
    id: str
    peak_bytes: int
    """The most that any worker of its pool has used for a job. It is 0 until the first job."""


class DeviceStatus(Struct, kw_only=True):
    """Describes a GPU, or a host's CPUs."""

    name: str
    host: str | None = None
    """It is None for the server's own host. Only there are a product and a capacity known."""
    product: str | None = None
    capacity_bytes: int | None = None
    counted_bytes: int | None = None
    """What the count at launch says that it needs for default jobs."""
    cordoned: bool = False
    workers: list[DeviceWorker] = []


class DeviceList(Struct):
    """Lists this host's GPUs, and every other device that has a worker."""

    devices: list[DeviceStatus]


def devices_of(snapshots: Sequence[Snapshot]) -> DeviceList:
    """Pipelines share cards, so it takes them all."""
    found: dict[tuple[str | None, str], DeviceStatus] = {}
    cordoned = {name for snapshot in snapshots for name in snapshot.cordoned}
    for index, card in enumerate(snapshots[0].plan.cards):
        name, capacity = f"cuda:{index}", card.memory_mib and (card.memory_mib - card.reserved_mib) * 2**20
        found[None, name] = DeviceStatus(
            name=name, product=card.name, capacity_bytes=capacity, cordoned=name in cordoned
        )
    for snapshot in snapshots:
        for budget in snapshot.plan.budgets:
            if snapshot.model and (device := found.get((None, budget.name))):
                device.counted_bytes = budget.peak_bytes(snapshot.model.admission.default_job)
        for pool in snapshot.pools:
            stage, peak = pool.plan.name, int(snapshot.peak_memory_bytes[pool.plan.name])
            for worker in pool.workers:
                host = None if worker.pid in pool.local_pids else worker.host
                use = DeviceWorker(model=snapshot.plan.served_name, stage=stage, id=worker.id, peak_bytes=peak)
                for name in dict.fromkeys(pool.plan.span(worker.device)):
                    found.setdefault((host, name), DeviceStatus(name=name, host=host)).workers.append(use)
    if cpu := found.get((None, "cpu")):
        cpu.capacity_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return DeviceList(list(found.values()))
