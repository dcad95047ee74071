"""Implements `stagepipe worker` and `stagepipe keygen`."""

import os
from pathlib import Path
from typing import Any

from stagepipe import logs
from stagepipe.config import devices, secrets
from stagepipe.config.environment import KEY_VARIABLES
from stagepipe.config.presets import expand
from stagepipe.errors import ConfigError
from stagepipe.protocol.addresses import Address


def run(
    connect: str,
    key_file: Path | None,
    device: str,
    model: str | None,
    data_address: str | None,
    probe: str | None,
    log_level: str,
    log_format: str,
    **orders: Any,
) -> None:
    from stagepipe.worker.remote.health import serve_probe
    from stagepipe.worker.remote.worker import RemoteWorker, RemoteWorkerArgs

    logs.configure(log_level, log_format, stage=orders["stage"])
    front, key = _address("--connect", connect), secrets.cluster_key(key_file)
    data = _address("--data-address", data_address, default_port=0) if data_address else None
    if key is None and not (front.is_loopback and (data is None or data.is_loopback)):
        raise ConfigError(f"beyond loopback a worker needs the cluster's key: set {KEY_VARIABLES['cluster']}")
    if data and data.is_wildcard:
        raise ConfigError(f"--data-address: other workers cannot reach {data.host}; give this host's own address")
    if model and model != "demo" and (folder := expand(model)).is_dir():
        model = str(folder.resolve())
    probe_address = _address("--probe", probe) if probe else None
    worker = RemoteWorker(
        RemoteWorkerArgs(front=front, key=key, device=_device(device), model=model, data=data, **orders)
    )
    for variable in KEY_VARIABLES.values():
        os.environ.pop(variable, None)  # A stage, and whatever it starts, has no use for them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if probe_address:
        serve_probe(probe_address, lambda: worker.is_ready)
    worker.run()


def write_key(file: Path) -> None:
    try:
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as target:
            target.write(secrets.new_cluster_key().hex() + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None


def _address(flag: str, text: str, default_port: int | None = None) -> Address:
    try:
        return Address.parse(text, default_port)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def _device(name: str) -> str:
    cards = devices.visible_cards()
    if name == "auto":
        return "cpu" if devices.why_no_gpu(cards) else "cuda:0"
    try:
        return devices.resolve_device(name, cards)
    except ValueError as error:
        raise ConfigError(f"--device: {error}") from None
