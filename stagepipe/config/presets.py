"""Finds the packaged presets and the demo model."""

import os
import re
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
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(os.path.expandvars(name)))  # noqa: PTH111


def with_variables(name: str, key: schema.KeyPath) -> str:
    """Only paths and models are read like this. A `$` in any other value is just a character."""
    expanded = os.path.expandvars(name)
    if unset := re.search(r"\$\{(\w+)\}|^\$(\w+)", expanded):
        raise schema.FieldError(key, f"the environment variable {unset[1] or unset[2]} is not set")
    if not expanded:
        raise schema.FieldError(key, f"{name} is empty in this environment")
    return expanded


def find_config(name: str) -> Path:
    if (path := config_named(name)) is None:
        raise ConfigError(f"{name}: no such file or preset; {schema.suggest(expand(name).stem, presets())}")
    return path


def config_named(name: str) -> Path | None:
    path = expand(name)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 - Path.exists raises on a name that is too long
        return path
    return presets().get(name)
