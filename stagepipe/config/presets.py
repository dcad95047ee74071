"""Finds the packaged presets and the demo model."""

import os
from pathlib import Path

from stagepipe import schema
from stagepipe.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parents[1]
DEMO_MODEL = _PACKAGE / "demo_model"


def presets() -> dict[str, Path]:
    # A wheel holds them inside the package; a checkout, beside it.
    packaged = _PACKAGE / "stage_configs"
    folder = packaged if packaged.is_dir() else _PACKAGE.parent / "stage_configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def expand(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user


def find_config(name: str) -> Path:
    path = expand(name)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 - Path.exists raises on a name that is too long
        return path
    known = presets()
    if name in known:
        return known[name]
    raise ConfigError(f"{name}: no such file or preset; {schema.suggest(path.stem, known)}")
