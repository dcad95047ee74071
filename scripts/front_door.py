"""Floods a server that has the default limits in three ways, and checks that it goes on serving a good client.

It exits 1 if a request gets a 500, if the good client is not served, or if the front process ever holds more than the
cap. The full queue takes 28 GB of disk; `--waiting` makes it shorter.
"""

import asyncio
import resource
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import click
import numpy as np
from PIL import Image

from tests.support.server import Server
from tests.support.steering import Steering, steered

CAP_BYTES = 2**30
SENDERS = 16
TAKES_IMAGES = "stages.denoiser.uses=tests.support.stages:DenoiserThatTakesImages"
HELD_SEED = 7


class Flood:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self.session, self.steering = server, session, Steering(server.folder)
        self.statuses: Counter[int] = Counter()
        noise = np.random.default_rng(0).integers(256, size=(3072, 3072, 3), dtype=np.uint8)
        self._file = server.folder / "large.png"  # A copy in memory for each request would be more than the host has.
        Image.fromarray(noise).save(self._file, compress_level=0)
        self.image = self._file.read_bytes()

    async def upload(self, seed: int) -> int:
        form = aiohttp.FormData({"prompt": "a", "size": "32x32", "seed": str(seed), "output_format": "npy"})
        form.add_field("input_reference", self._file.open("rb"), filename="large.png")
        async with self.session.post(f"{self.server.url}/v1/videos/sync", data=form) as reply:
            await reply.read()
            self.statuses[reply.status] += 1
            return reply.status

    async def full_queue(self, count: int) -> bool:
        self.steering.hold("denoiser", HELD_SEED)
        waiting: list[asyncio.Task[int]] = []
        while (accepted := len(list(self.server.state.glob("inputs/*")))) < count and not self.statuses:
            while len(waiting) < min(accepted + SENDERS, count):
                waiting.append(asyncio.create_task(self.upload(HELD_SEED)))
            await asyncio.sleep(0.05)
        async with self.session.get(f"{self.server.url}/v1/videos") as reply:
            is_served = reply.ok
        click.echo(f"{accepted} requests wait, and one more gets {await self._one_more()}")
        self.steering.clear()
        return is_served and set(await asyncio.gather(*waiting)) == {200} and await self.upload(1) == 200

    async def stalled_uploads(self, count: int) -> bool:
        head = f"POST /v1/videos HTTP/1.1\r\nHost: x\r\nContent-Length: {len(self.image)}\r\n\r\n".encode()
        return await self._served_beside(count, head + self.image[: 4 * 2**20])

    async def idle_connections(self, count: int) -> bool:
        return await self._served_beside(count, b"")

    async def _one_more(self) -> int | str:
        done, _ = await asyncio.wait([task := asyncio.create_task(self.upload(1))], timeout=5)
        return task.result() if done else "a place too"

    async def _served_beside(self, count: int, data: bytes) -> bool:
        writers = []
        for _ in range(count):
            writers.append(writer := (await asyncio.open_connection("127.0.0.1", self.server.port))[1])
            writer.write(data)
            await writer.drain()
        await asyncio.sleep(1)  # Only then does the last upload count as stalled.
        is_served = await self.upload(1) == 200
        for writer in writers:
            writer.close()
        return is_served


def peak_bytes(server: Server) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


async def run(server: Server, waiting: int, stalled: int, idle: int) -> bool:
    has_passed = True
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        flood = Flood(server, session)
        click.echo(f"At rest: {peak_bytes(server) / 2**20:.0f} MiB. The image has {len(flood.image) / 2**20:.1f} MiB.")
        for step, count in (
            (flood.full_queue, waiting),
            (flood.stalled_uploads, stalled),
            (flood.idle_connections, idle),
        ):
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
            is_served, peak = await step(count), peak_bytes(server)
            click.echo(f"{step.__name__}, {count}: peak {peak / 2**20:.0f} MiB, good client served: {is_served}")
            has_passed &= is_served and peak < CAP_BYTES
    click.echo(f"Statuses: {dict(flood.statuses)}")
    return has_passed and 500 not in flood.statuses and "Traceback" not in server.log


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--waiting", default=1001, help="One job runs, and the others fill the queue.")
@click.option("--stalled", default=500)
@click.option("--idle", default=5000)
def main(waiting: int, stalled: int, idle: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, "synthetic", *steered("synthetic"), TAKES_IMAGES, "timeouts.step_s=3600") as server,
    ):
        server.process.rlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        if not asyncio.run(run(server, waiting, stalled, idle)):
            raise click.ClickException("the check failed")


if __name__ == "__main__":
    main()
