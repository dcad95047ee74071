"""A GPU host may have pytest and nothing else of the dev extra, so fixtures import what they need themselves."""

import gc
import os
from importlib.util import find_spec

import pytest

# Several test processes share the cores, so a thread that spins while it waits keeps another from its work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.disable()  # Collecting the tests imports torch and Diffusers, whose million objects stay for good.

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """The files of these folders share a browser, servers or databases, which each process would start again."""
    from xdist.scheduler import LoadFileScheduling

    class ByFileOrFolder(LoadFileScheduling):
        def _split_scope(self, nodeid):
            folder = (file := super()._split_scope(nodeid)).rpartition("/")[0]
            return folder if folder in ("tests/page", "tests/service", "tests/shared") else file

    gc.enable()  # This process only hands the tests out, and collects none.
    return ByFileOrFolder(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"needs a CUDA device, and torch {torch.__version__} sees none")


@pytest.fixture(scope="session")
def wan21(tmp_path_factory):
    from tests.support.checkpoints import build_wan21

    return build_wan21(tmp_path_factory.mktemp("wan21"))


@pytest.fixture(scope="session")
def _demo(tmp_path_factory):
    from tests.support.server import Server
    from tests.support.steering import steered

    settings = [*steered("wan"), "recovery.checkpoint_interval_s=0", "aliases=[sora-2]"]
    with Server(tmp_path_factory.mktemp("demo"), "demo", *settings) as server:
        yield server


@pytest.fixture(scope="session")
def _synthetic(tmp_path_factory):
    from tests.support.server import Server
    from tests.support.steering import steered

    settings = [*steered("synthetic"), "recovery.checkpoint_interval_s=0", "timeouts.heartbeat_s=2"]
    with Server(tmp_path_factory.mktemp("synthetic"), "synthetic", *settings) as server:
        yield server


def _shared(server):
    """Every test must leave a shared server as it found it: credits, files, arenas, descriptors and processes."""
    from tests.support.steering import Steering

    server.steering = Steering(server.folder)
    if server.process.poll() is not None:
        server.restart()
    server.assert_at_rest()
    footprint = server.footprint()
    yield server
    server.steering.clear()
    server.assert_at_rest(footprint)


@pytest.fixture
def demo(_demo):
    yield from _shared(_demo)


@pytest.fixture
def synthetic(_synthetic):
    yield from _shared(_synthetic)


@pytest.fixture
def sdk(demo):
    import openai

    with openai.OpenAI(base_url=f"{demo.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def _studio(tmp_path_factory):
    from tests.support.studio import studio_server

    with studio_server(tmp_path_factory.mktemp("studio")) as server:
        yield server


@pytest.fixture
def studio(_studio):
    from tests.support.studio import empty

    yield _studio
    empty(_studio)


@pytest.fixture(scope="session")
def _browser():
    from tests.support.browser import NEEDS, start_chromium

    with start_chromium() or pytest.skip(NEEDS) as browser:
        yield browser


@pytest.fixture
def page(_browser):
    from tests.support.browser import LAPTOP, Page

    (page := Page(_browser)).emulate(LAPTOP)
    yield page
    page.leave()
