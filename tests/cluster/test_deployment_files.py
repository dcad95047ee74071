"""What examples/deploy asks of stagepipe is what stagepipe has."""

import re

import click
import pytest
import yaml

from stagepipe.cli import main
from stagepipe.config.environment import KEY_VARIABLES
from stagepipe.config.plan import load_plan
from tests.support.server import ROOT

EXAMPLES = ROOT / "examples/deploy"
DEPLOY = EXAMPLES / "outside-workers"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
DOCUMENTS = [
    document
    for name in ("front", "workers", "scaling")
    for document in yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text())
]
OBJECTS = {(document["kind"], document["metadata"]["name"]): document["spec"] for document in DOCUMENTS}
CONTAINERS = [spec["template"]["spec"]["containers"][0] for (kind, _), spec in OBJECTS.items() if kind == "Deployment"]


def parsed(arguments):
    return main.commands[arguments[0]].make_context(arguments[0], arguments[1:], click.Context(main)).params


@pytest.mark.parametrize(
    "commands",
    [[one["command"] for one in SERVICES.values()], [one["args"] for one in CONTAINERS]],
    ids=["compose", "k8s"],
)
def test_every_pool_has_workers_that_connect_to_the_control_port(commands):
    front, *workers = map(parsed, commands)
    (config,), (listen,) = front["configs"], front["listen"]
    config = config.replace("/config", str(DEPLOY / "kubernetes"))
    plan = load_plan(config, overrides=[*front["overrides"], f"cluster.listen={listen}"])
    assert [worker["stage"] for worker in workers] == [pool.name for pool in plan.pools if not pool.devices]
    assert {worker["connect"].rpartition(":")[2] for worker in workers} == {str(plan.listen.port)}


@pytest.mark.parametrize("name", [KEY_VARIABLES["cluster"], "HF_TOKEN"])
def test_every_container_gets_the_cluster_key_and_the_hubs_token(name):
    compose = [service["environment"] for service in SERVICES.values()]
    kubernetes = [[variable["name"] for variable in container["env"]] for container in CONTAINERS]
    assert [name in names for names in [*compose, *kubernetes]] == [True] * 8


def test_an_update_needs_no_spare_gpu():
    on_gpus = [spec for spec in OBJECTS.values() if "nvidia.com/gpu" in str(spec)]
    assert [spec["strategy"]["rollingUpdate"] for spec in on_gpus] == [{"maxSurge": 0, "maxUnavailable": 1}] * 3


def test_labels_tell_the_services_apart():
    api, control = (document["metadata"]["labels"] for document in DOCUMENTS if document["kind"] == "Service")
    assert api["app"] == control["app"] and api != control


def test_the_image_has_the_compiler_that_compile_needs():
    assert re.search(r"^RUN .*apt-get install .* g\+\+ ", (EXAMPLES / "Dockerfile").read_text(), re.MULTILINE)


def test_the_control_service_reaches_a_front_process_that_is_not_ready():
    service = parsed(CONTAINERS[1]["args"])["connect"].partition(":")[0]
    assert OBJECTS["Service", service]["publishNotReadyAddresses"]


def test_the_scaling_metric_exists(synthetic):
    assert 'stagepipe_backlog_seconds{stage="denoiser"}' in str(OBJECTS["ScaledObject", "stagepipe-denoiser"])
    assert synthetic.metric("backlog_seconds", stage="denoiser") == 0


def test_the_two_servers_of_each_example_share_a_store_and_have_time_to_drain():
    compose = yaml.safe_load((EXAMPLES / "compose.yaml").read_text())["services"]
    behind_proxy = re.findall(r"server \w+ (\w+):8000", (EXAMPLES / "haproxy.cfg").read_text())
    deployment = next(yaml.safe_load_all((EXAMPLES / "kubernetes/servers.yaml").read_text()))["spec"]
    pod = deployment["template"]["spec"]
    servers = [(compose[name]["command"], int(compose[name]["stop_grace_period"][:-1])) for name in behind_proxy]
    servers += [(pod["containers"][0]["args"], pod["terminationGracePeriodSeconds"] - 5)] * deployment["replicas"]
    assert len(servers) == 4
    for arguments, grace_s in servers:
        flags = parsed(arguments)
        file = flags["configs"][0].replace("/config", str(EXAMPLES / "kubernetes"))
        config = load_plan(file, overrides=flags["overrides"]).config
        assert config.store.database and config.store.files and config.public_url
        assert grace_s > config.timeouts.shutdown_grace_s + 2 * config.timeouts.shutdown_checkpoint_s
    assert "[postgres,s3" in (EXAMPLES / "Dockerfile").read_text()
