import os
import subprocess
import sys

import pytest

from stagepipe import ConfigError
from stagepipe.config import devices
from stagepipe.config.plan import load_plan


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts a driver's `nvidia-smi` on the path, and a CUDA build of torch in the package list."""

    def install(cards, visible=None, name="NVIDIA H100"):
        rows = "".join(
            f"echo '{index}, GPU-{index}{index}aa-bb, {name.format(index)}, 81559'\n" for index in range(cards)
        )
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in *reserved) echo '0, 559'; exit;; esac\n{rows}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(devices.metadata, "version", lambda name: "2.13.0")

    return install


def test_the_drivers_reserve_is_read_where_it_is_reported(machine):
    machine(2)
    assert [(card.memory_mib, card.reserved_mib) for card in devices.visible_cards()] == [(81559, 559), (81559, 0)]


def placement(**settings):
    plan = load_plan("wan_t2v", overrides={f"stages.{key.replace('_', '.')}": value for key, value in settings.items()})
    return [",".join(pool.devices).replace("cuda:", "") for pool in plan.pools]


@pytest.mark.parametrize(
    ("cards", "denoisers", "expected"),
    [
        (1, 1, ["0", "0", "0"]),
        (2, 1, ["1", "0", "1"]),
        (3, 1, ["1", "0", "2"]),
        (2, 2, ["0", "0,1", "1"]),
        (4, 3, ["3", "0,1,2", "3"]),
    ],
)
def test_auto_gives_the_denoiser_its_own_cards_where_it_can(machine, cards, denoisers, expected):
    machine(cards)
    assert placement(denoiser_replicas=denoisers) == expected


def test_each_expert_gets_a_card_of_its_own(machine):
    machine(3)
    assert [pool.devices for pool in load_plan("wan22_t2v_experts").pools] == [(f"cuda:{n}",) for n in (2, 0, 1, 2)]


def test_auto_works_around_named_devices(machine):
    machine(2)
    assert placement(denoiser_devices="cuda:1") == ["0", "1", "0"]
    assert placement(encoder_devices="cuda:0") == ["0", "1", "0"]


@pytest.mark.parametrize(("cards", "visible"), [(0, None), (2, ""), (2, "-1"), (0, "0")])
def test_auto_falls_back_to_the_cpu_with_a_notice(machine, cards, visible):
    machine(cards, visible)
    assert placement() == ["cpu"] * 3
    assert "run on the CPU" in load_plan("wan_t2v").notices[0]


def test_gpu_edges_try_cuda_ipc_first(machine):
    machine(1)
    plan = load_plan("wan_t2v", overrides={"stages.encoder.devices": "cpu"})
    assert [pool.settings.output_connectors for pool in plan.pools] == [("shm",), ("cuda_ipc", "shm"), ()]


def test_indices_count_within_the_visible_cards(machine):
    machine(8, "2,3,4,5")
    assert load_plan("wan_t2v").cards[2].physical == "4"
    assert placement(denoiser_devices=["GPU-55aa", "cuda:2"], denoiser_replicas=2)[1] == "3,2"
    for refused in ("cuda:4", "GPU-00aa", "GPU-"):
        with pytest.raises(ConfigError, match=r"stages\.denoiser\.devices"):
            placement(denoiser_devices=refused)


def test_visible_cards_may_be_listed_by_uuid(machine):
    machine(4, "GPU-33aa-bb,GPU-11")
    assert [card.physical for card in load_plan("wan_t2v").cards] == ["3", "1"]


@pytest.mark.parametrize(("own", "expected"), [(None, "PCI_BUS_ID"), ("FASTEST_FIRST", "FASTEST_FIRST")])
@pytest.mark.parametrize("entry", ["fork_server", "ranks.__main__", "remote.worker", "inline"])
def test_whatever_computes_has_its_cards_ordered_before_it_imports_torch(tmp_path, entry, own, expected):
    (tmp_path / "torch.py").write_text("import os\nprint(os.environ.get('CUDA_DEVICE_ORDER'), flush=True)\nos._exit(0)")
    env = {name: value for name, value in os.environ.items() if name != "CUDA_DEVICE_ORDER"}
    command = [sys.executable, "-c", f"import stagepipe.worker.{entry}, torch"]
    said = subprocess.check_output(command, cwd=tmp_path, env=env | ({"CUDA_DEVICE_ORDER": own} if own else {}))
    assert said.decode().strip() == expected


def test_unlike_cards_follow_the_users_own_order(machine, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "class cuda:\n"
        "    def device_count(): return 2\n"
        "    def get_device_properties(index): return type('', (), {'uuid': ['11aa-bb', '00aa-bb'][index]})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    machine(2, name="Model {}")
    assert placement(denoiser_devices="GPU-11")[1] == "1"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert [card.name for card in devices.visible_cards()] == ["Model 1", "Model 0"]
    assert placement(denoiser_devices="GPU-11")[1] == "0"


def test_default_threads_do_not_follow_the_replica_count():
    def threads(replicas):
        return [
            pool.settings.threads
            for pool in load_plan("wan_t2v", overrides={"stages.denoiser.replicas": replicas}).pools
        ]

    assert threads(1) == threads(8)
