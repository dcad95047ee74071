"""Finds the class that a `uses` entry names. Run as a program, it answers `config/stage_catalog.py` with roles."""

import contextlib
import json
import pkgutil
import sys
from importlib import metadata

from stagepipe import schema
from stagepipe.config.stage_catalog import BUILT_IN_STAGES
from stagepipe.stages.base import Stage

ENTRY_POINT_GROUP = "stagepipe.stages"


def find_stage(name: str) -> type[Stage]:
    target = name if ":" in name else BUILT_IN_STAGES[name].target if name in BUILT_IN_STAGES else _installed(name)
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise schema.FieldError(("uses",), f"cannot import {target}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise schema.FieldError(("uses",), f"{target} is not a subclass of stagepipe.Stage")
    return found


def _installed(name: str) -> str:
    installed = {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        hint = schema.suggest(name, [*BUILT_IN_STAGES, *installed])
        raise schema.FieldError(("uses",), f"unknown stage '{name}'; {hint} (your own is written module:Class)")
    return installed[name]


def _print_roles() -> None:
    names, import_paths = json.load(sys.stdin)
    sys.path.extend(import_paths)
    roles = {}
    for name in names:
        with contextlib.suppress(Exception):
            roles[name] = find_stage(name).role
    print(f"\n{json.dumps(roles)}")  # Importing a stage may print too, so the answer is the last line.


if __name__ == "__main__":
    _print_roles()
