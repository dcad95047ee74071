"""The budgets for bodies and connections, and requests that are odd before they reach a route."""

import contextlib
import gzip
import io
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.clips import data_url
from tests.support.server import STAGEPIPE, Server, run_cli, wait_for
from tests.support.steering import Steering, steered

MIB = 2**20
TAKES_IMAGES = "stages.denoiser.uses=tests.support.stages:DenoiserThatTakesImages"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = [*steered("synthetic"), TAKES_IMAGES, f"http={{read_timeout_s: 3, max_buffered_bytes: {100 * MIB}}}"]
    command = ["sh", "-c", 'ulimit -S -n 256 && ulimit -H -n 1024 && exec "$@"', "sh", *STAGEPIPE]
    with Server(tmp_path_factory.mktemp("door"), "synthetic", *settings, command=command) as server:
        server.steering = Steering(server.folder)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connect(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as sockets:

        def connect(path=None, body=b"", **headers):
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
            if path:
                lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
                client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\n{''.join(lines)}\r\n".encode() + body)
            return client

        yield connect
    server.steering.clear()
    server.assert_at_rest()


def error_on(client):
    (reply := HTTPResponse(client)).begin()
    return reply.status, json.load(reply)["error"]["code"]


@contextlib.contextmanager
def growth_below(server, most_mib):
    """Of the front process's peak memory."""

    def peak():
        with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

    before = server.process.memory_info().rss / MIB
    with open(f"/proc/{server.process.pid}/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")
    yield
    assert peak() - before < most_mib


def picture(side, kind="PNG", **options):
    noise = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_a_request_that_waits_holds_no_upload(server, connect):
    image = picture(1800, compress_level=0)
    url = data_url(image)
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": url}}]
    common = {"seed": 1, "size": "32x32"}
    kinds = [
        ("/v1/videos/sync", {"data": {"prompt": "a", **common}, "files": {"input_reference": ("a; b; c.png", image)}}),
        ("/v1/images/generations", {"json": {"prompt": "a", "image": url.rstrip("="), **common}}),
        ("/v1/chat/completions", {"json": {"messages": [{"role": "user", "content": parts}], **common}}),
        ("/v1/videos", {"json": {"prompt": "a", "image": url, "stream": True, **common}}),
    ]
    server.steering.hold("denoiser", seed=1)
    with ThreadPoolExecutor(20) as clients, growth_below(server, 90):
        replies = []
        for path, options in kinds * 5:
            replies.append(clients.submit(server.post, path, **options))
            wait_for(lambda: replies[-1].done() or len(list(server.state.glob("inputs/*"))) == len(replies))
        server.steering.clear()
    assert [reply.result().status_code for reply in replies] == [200] * 20


def test_stalled_bodies_share_one_budget_give_way_to_a_good_one_and_time_out(server, connect):
    bomb = gzip.compress(b'{"prompt": "' + b" " * 31 * MIB)
    with growth_below(server, 40):
        stalled = [
            connect("/v1/videos", bomb[:-8], Content_Encoding="gzip", Content_Length=len(bomb)) for _ in range(40)
        ]
        upload = {"data": {"prompt": "a", "size": "32x32"}, "files": {"image": picture(1800, compress_level=0)}}
        assert server.sync().ok
        assert set(map(error_on, stalled)) == {(503, "too_many_uploads"), (408, "request_timeout")}
    stalled = [connect("/v1/videos", bytes(24 * MIB), Content_Length=30 * MIB) for _ in range(4)]
    wait_for(lambda: server.post("/v1/videos/sync", **upload).ok)
    assert (503, "too_many_uploads") in map(error_on, stalled)


def test_images_are_checked_one_at_a_time(server):
    Image.new("RGB", (7000, 7000)).save(file := io.BytesIO(), "JPEG", progressive=True, subsampling=0)

    def post(_):
        return server.post("/v1/videos/sync", data={"prompt": "a", "size": "32x32"}, files={"image": file.getvalue()})

    with ThreadPoolExecutor(3) as clients, growth_below(server, 400):
        assert all(reply.ok for reply in clients.map(post, range(3)))


def test_idle_sockets_past_the_descriptor_limit_take_nothing_from_a_good_client(server, connect):
    assert server.process.rlimit(psutil.RLIMIT_NOFILE) == (1024, 1024)
    job = server.submit()
    idle = [connect() for _ in range(1100)]
    assert server.get("/liveness").ok and server.content(job)
    server.kill_worker("denoiser")
    assert server.generate() == server.content(job)
    assert {client.recv(1) for client in idle} == {b""}


def test_past_the_cap_a_request_gets_a_503_that_names_it_and_probes_are_served(server, connect):
    server.steering.hold("denoiser", seed=1)
    body = b'{"prompt": "a", "seed": 1}'
    for _ in range(352):
        connect("/v1/videos/sync", body, Content_Length=len(body))
    wait_for(lambda: sum(map(server.health().get, ("queue_depth", "in_flight"))) == 352)
    refused = server.sync()
    assert refused.status_code == 503 and "352 requests (ulimit -n)" in refused.json()["error"]["message"]
    assert server.get("/liveness").ok


def test_a_burst_of_uploads_that_come_with_their_headers_is_served_whole(server, connect):
    body = json.dumps({"prompt": "a", "user": "a" * 200_000}).encode()
    clients = [connect("/v1/videos/sync", body, Content_Length=len(body)) for _ in range(150)]
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_headers_that_never_end_are_cut_off(server, connect):
    with contextlib.suppress(ConnectionError), growth_below(server, 20):
        for client in [connect() for _ in range(30)]:
            with contextlib.suppress(ConnectionError):
                client.sendall(
                    b"GET / HTTP/1.1\r\n" + b"".join(b"A%d: %s\r\n" % (n, b"a" * 30_000) for n in range(100))
                )
                assert client.recv(1) == b""


def test_a_client_that_asks_first_is_told_to_go_on_only_if_its_body_could_be_taken(server, connect):
    refused = connect("/v1/videos", Expect="100-continue", Content_Length=100 * 10**9)
    assert refused.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413" and error_on(refused) == (413, "body_too_large")
    allowed = connect("/v1/videos/sync", Expect="100-continue", Content_Length=15)
    assert allowed.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    allowed.sendall(b'{"prompt": "a"}')
    assert allowed.recv(12) == b"HTTP/1.1 200"


def test_what_aiohttp_refuses_has_our_error_form_and_a_listener_that_leaves_no_traceback(server, connect):
    assert error_on(connect("/v1/videos", b"abc", Content_Encoding="br", Content_Length=3))[0] == 400
    assert error_on(connect("/v1/videos", Content_Length="many")) == (400, "invalid_request")
    body = b'{"prompt": "a", "stream": true, "num_inference_steps": 1000}'
    for _ in range(20):
        client = connect("/v1/videos", body, Content_Length=len(body))
        client.recv(1)
        client.close()
    server.assert_at_rest()
    assert "Traceback" not in server.log


def test_the_command_line_uses_no_proxy_for_loopback(server):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = ("http_proxy", "HTTP_PROXY", "all_proxy")
        env = dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}") | {"no_proxy": "", "NO_PROXY": ""}
        assert run_cli("status", "--url", server.url, env=env).returncode == 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
