"""One server with tenants, webhooks, tracing and an optional filter, which the tests of this folder share."""

import base64
import copy

import pytest

from stagepipe.config.tenants import add_tenant
from tests.support.receiver import Receiver
from tests.support.server import Server, wait_for
from tests.support.steering import Steering

SECRET = "whsec_" + base64.b64encode(b"a secret that only the tests know").decode()
STAGES = """stages=[
  {name: encoder, uses: "tests.support.synthetic_stages:CachingEncoder", devices: cpu, threads: 1},
  {name: denoiser, uses: "tests.support.synthetic_stages:PreviewingDenoiser", devices: cpu, threads: 1},
  {name: decoder, devices: cpu,
   uses: ["tests.support.synthetic_stages:SyntheticDecoder", "tests.support.synthetic_stages:Filter"]}]"""


class Service(Server):
    """It calls with the admin key. `alice` and `bob` are the same server as those tenants see it."""

    def calling_with(self, key):
        other = copy.copy(self)
        other.key = key
        return other

    alice = property(lambda self: self.calling_with(self.keys["alice"]))
    bob = property(lambda self: self.calling_with(self.keys["bob"]))

    def set_terms(self, name, terms):
        """`terms` is YAML for inside the tenant's mapping."""
        self.tenants_file.write_text(self.first_tenants.replace(f"{name}:\n", f"{name}:\n  {terms}\n"))

    def tenant(self, name):
        return next(tenant for tenant in self.status()["tenants"] if tenant["name"] == name)


@pytest.fixture(scope="package")
def _service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    keys = {name: add_tenant(folder / "tenants.yaml", name) for name in ("alice", "bob")}
    (folder / "secret").write_text(SECRET + "\n")
    with Receiver() as receiver, Receiver() as other, Receiver() as collector:
        settings = [
            STAGES,
            f"access.tenants_file={folder}/tenants.yaml",
            f"webhooks={{hosts: ['{receiver.host}', '{other.host}'], secret_file: '{folder}/secret'}}",
            "public_url=https://video.example.com/api/",
        ]
        env = {"STAGEPIPE_API_KEY": "old-key", "STAGEPIPE_ADMIN_KEY": "admin-key"}
        env |= {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/v1/traces", "OTEL_BSP_SCHEDULE_DELAY": "100"}
        server = Service(folder, "synthetic", *settings, flags=["--log-format=json"], env=env, key="admin-key")
        server.keys, server.tenants_file, server.steering = keys, folder / "tenants.yaml", Steering(folder)
        server.receiver, server.other_receiver, server.collector = receiver, other, collector
        server.first_tenants = server.tenants_file.read_text()
        with server:
            yield server


@pytest.fixture
def service(_service):
    yield _service
    _service.steering.clear()
    _service.tenants_file.write_text(_service.first_tenants)
    _service.receiver.answers.clear()
    wait_for(lambda: not any(_service.status()["jobs"].values()))
    assert not [secret for secret in (SECRET[6:], "admin-key", *_service.keys.values()) if secret in _service.log]
