"""What examples/deploy asks of stagepipe is what stagepipe has."""

import click
import pytest
import yaml

from stagepipe.cli import main
from stagepipe.config.plan import load_plan
from stagepipe.config.secrets import KEY_VARIABLES
from tests.support.server import ROOT

DEPLOY = ROOT / "examples/deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
OBJECTS = {
    (document["kind"], document["metadata"]["name"]): document["spec"]
    for name in ("front", "workers", "scaling")
    for document in yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text())
}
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


def test_every_container_gets_the_cluster_key():
    compose = [service["environment"] for service in SERVICES.values()]
    kubernetes = [[variable["name"] for variable in container["env"]] for container in CONTAINERS]
    assert [KEY_VARIABLES["cluster"] in names for names in [*compose, *kubernetes]] == [True] * 8


def test_the_control_service_reaches_a_front_process_that_is_not_ready():
    service = parsed(CONTAINERS[1]["args"])["connect"].partition(":")[0]
    assert OBJECTS["Service", service]["publishNotReadyAddresses"]


def test_the_scaling_metric_exists(synthetic):
    assert 'stagepipe_backlog_seconds{stage="denoiser"}' in str(OBJECTS["ScaledObject", "stagepipe-denoiser"])
    assert synthetic.metric("backlog_seconds", stage="denoiser") == 0
