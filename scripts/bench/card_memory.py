"""A card's memory as its driver counts it, with CUDA's contexts and the allocators' caches, which torch leaves out."""

import contextlib
import subprocess
import threading
from collections.abc import Iterator

from stagepipe.config.devices import Gpu, visible_cards

_PERIOD_MS = 50


def card_of(device: str) -> Gpu:
    return visible_cards()[int(device.removeprefix("cuda:"))]


@contextlib.contextmanager
def watching(device: str) -> Iterator[list[int]]:
    """Yields a growing list of the MiB in use by all processes. It starts with one sample, and is empty for a CPU."""
    samples: list[int] = []
    if device == "cpu":
        yield samples
        return
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--loop-ms={_PERIOD_MS}"]
    command = ["nvidia-smi", f"--id={card_of(device).uuid}", *query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read_on() -> None:
            for line in process.stdout:
                samples.append(int(line))

        reader = threading.Thread(target=read_on)
        try:
            if (first := process.stdout.readline().strip()).isdigit():  # A MIG slice says "[Insufficient Permissions]".
                samples.append(int(first))
                reader.start()
            yield samples
        finally:
            process.kill()
            if samples:
                reader.join()
