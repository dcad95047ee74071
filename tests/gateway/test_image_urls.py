"""Fetching a reference image: from a host that this test runs, directly or through it as a proxy."""

import asyncio
import contextlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stagepipe import RequestError
from stagepipe.config.keys import AccessConfig, Config, Http
from stagepipe.gateway.parsing.budget import SMALL_BYTES, BodyBudget, BodyBuffer
from stagepipe.gateway.parsing.references import load_inputs
from stagepipe.protocol.proxies import proxy_for


class Host(BaseHTTPRequestHandler):
    """It answers with the target that it was asked for. `/to/X` redirects to X."""

    def do_GET(self):
        location = self.path.partition("/to/")[2] or (self.path if self.path == "/loop" else "")
        self.send_response(302 if location else 200)
        self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *details):
        pass


@pytest.fixture
def host(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def fetch(host, tmp_path):
    config = Config(stages=[], access=AccessConfig(image_hosts=[host, "images.test"]))

    async def fetch(url):
        with contextlib.closing(BodyBuffer(BodyBudget(Http(), tmp_path))) as buffer:
            return (await load_inputs({"image": {"image": url}}, config, buffer, [])).files["image"][0].decode()

    return fetch


async def test_a_url_is_sent_as_given_also_after_a_redirect(host, fetch):
    signed = "/user%40shop/a%281%29%7e.png?until=12%3A00&sig=a%2Bb+c"
    assert await fetch(f"http://{host}{signed}") == await fetch(f"http://{host}/to/{signed}") == signed
    assert await fetch(f"http://{host}/a b/é.png") == "/a%20b/%C3%A9.png"


async def test_each_hop_must_be_on_a_listed_host_and_there_are_few(host, fetch):
    with pytest.raises(RequestError, match="does not fetch from that host"):
        await fetch(f"http://{host}/to/http://{host.replace('127.0.0.1', 'localhost')}/a.png")
    with pytest.raises(RequestError, match="redirects more than 5 times"):
        await fetch(f"http://{host}/loop")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
async def test_proxy_variables_are_followed_except_for_loopback(host, fetch, monkeypatch, variable):
    monkeypatch.setenv(variable, host)
    assert await fetch("http://images.test/a.png") == "http://images.test/a.png"
    assert await fetch(f"http://{host}/a.png") == "/a.png"
    monkeypatch.setenv("no_proxy", ".test, 192.0.2.0/24")
    assert proxy_for("http://images.test/a.png") is proxy_for("http://192.0.2.7/a.png") is None


async def test_large_requests_that_wait_for_a_silent_host_hold_up_no_other(tmp_path):
    budget, reached = BodyBudget(Http(), tmp_path), asyncio.Queue()
    async with await asyncio.start_server(lambda *streams: reached.put_nowait(streams), "127.0.0.1") as silent:
        name = f"127.0.0.1:{silent.sockets[0].getsockname()[1]}"
        config = Config(stages=[], access=AccessConfig(image_hosts=[name]))

        async def request():
            with contextlib.closing(BodyBuffer(budget)) as buffer:
                buffer.append(bytes(2 * SMALL_BYTES))
                await buffer.process(buffer.read)
                await load_inputs({"image": {"image": f"http://{name}/"}}, config, buffer, [])

        requests = [asyncio.create_task(request()) for _ in range(4)]
        async with asyncio.timeout(10):
            connections = [await reached.get() for _ in requests]
        for task, (_, writer) in zip(requests, connections, strict=True):
            task.cancel()
            writer.close()
        await asyncio.wait(requests)
    assert budget.bytes_aside == 0
