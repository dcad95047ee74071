"""Our sockets and processes with no bookkeeping, no tensors and no files, on the port given as the argument.

It is the floor under stagepipe's cost: what is left if everything but aiohttp and ZeroMQ were free.
"""

import asyncio
import itertools
import multiprocessing
import sys
import tempfile

import uvloop
import zmq
from aiohttp import web
from msgspec import json, msgpack

from scripts.bench.peers import work

STAGES = (work.encode, work.denoise, work.decode)


def run_stage(index: int, address: str) -> None:
    socket = zmq.Context().socket(zmq.DEALER)
    socket.identity = b"%d" % index
    socket.connect(address)
    socket.send(b"")
    while True:
        job, value = msgpack.decode(socket.recv())
        socket.send(msgpack.encode([job, STAGES[index](value)]))


async def serve(socket: zmq.Socket, port: int) -> None:
    loop, numbers, waiting = asyncio.get_running_loop(), itertools.count(), {}

    def relay() -> None:
        while socket.get(zmq.EVENTS) & zmq.POLLIN:
            stage, body = socket.recv_multipart()
            if int(stage) + 1 < len(STAGES):
                socket.send_multipart([b"%d" % (int(stage) + 1), body])
            else:
                job, result = msgpack.decode(body)
                waiting.pop(job).set_result(result)

    async def generate(request: web.Request) -> web.Response:
        waiting[job := next(numbers)] = done = loop.create_future()
        socket.send_multipart([b"0", msgpack.encode([job, json.decode(await request.read())])])
        relay()  # Sending can swallow the descriptor's edge.
        return web.Response(body=await done)

    loop.add_reader(socket.fileno(), relay)
    app = web.Application()
    app.router.add_post(work.PATH, generate)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await loop.create_future()


if __name__ == "__main__":
    address = f"ipc://{tempfile.gettempdir()}/control"
    for index in range(len(STAGES)):
        multiprocessing.Process(target=run_stage, args=[index, address], daemon=True).start()
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(address)
    for _ in STAGES:
        router.recv_multipart()
    uvloop.run(serve(router, int(sys.argv[1])))
