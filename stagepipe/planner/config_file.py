"""Writes a placement as a config."""

from collections.abc import Sequence
from typing import Any, ClassVar

import yaml

from stagepipe.errors import ConfigError
from stagepipe.planner.placements import PlacedPool, Placement
from stagepipe.planner.profile import Profile
from stagepipe.planner.sources import config_data

_SET_BY_THE_PLAN = ("name", "uses", "replicas", "devices", "autoscale")

Entry = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """Writes YAML with few quotes.

    A config's values are read as the types that their keys take, so only text that looks like null needs quotes.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }

    def ignore_aliases(self, data: object) -> bool:
        return True


def require_config(profile: Profile) -> dict[str, Any]:
    if data := config_data(profile):
        return data
    raise ConfigError("no config can be written, because the profile has neither a 'preset' nor a 'config'")


def render(profile: Profile, placement: Placement) -> tuple[str, list[str]]:
    """The file's text, and notes on what it could not keep."""
    data = require_config(profile)
    entries = {entry["name"]: entry for entry in data["stages"]}
    notes = [
        f"the config has fixed counts: {name}'s autoscale is left out"
        for name in entries
        if entries[name].get("autoscale")
    ]
    stages = []
    for pool in placement:
        chained = [entries[stage.name] for stage in pool.stages]
        if clash := _clash(chained):
            notes.append(f"{pool.name} is written as a pool for each stage on the same cards, as their {clash} differs")
            for stage, entry in zip(pool.stages, chained, strict=True):
                stages.append(
                    _entry(PlacedPool((stage,), pool.cards if stage.gpu else (None,) * len(pool.cards)), [entry])
                )
        else:
            stages.append(_entry(pool, chained))
    text = yaml.dump(
        _as_text(data | {"stages": stages}),
        Dumper=_Dumper,
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
        width=120,
    )
    return f"# Written by `stagepipe plan`.\n{text}", notes


def _clash(chained: Sequence[Entry]) -> str | None:
    """A chain has one dtype and one set of options."""
    if len({entry.get("dtype") or "auto" for entry in chained}) > 1:
        return "dtype"
    options: dict[str, object] = {}
    for entry in chained:
        for key, value in (entry.get("options") or {}).items():
            if options.setdefault(key, value) != value:
                return f"options.{key}"
    return None


def _entry(pool: PlacedPool, chained: Sequence[Entry]) -> Entry:
    uses = [
        name for entry in chained for name in ([entry["uses"]] if isinstance(entry["uses"], str) else entry["uses"])
    ]
    devices = "cpu" if None in pool.cards else [f"cuda:{card}" for card in pool.cards]
    placed = {"name": pool.name, "uses": uses if len(uses) > 1 else uses[0], "replicas": len(pool.cards)}
    kept = {key: value for key, value in chained[0].items() if key not in _SET_BY_THE_PLAN}
    options = {key: value for entry in chained for key, value in (entry.get("options") or {}).items()}
    return placed | {"devices": devices} | kept | ({"options": options} if options else {})


def _as_text(value: object) -> object:
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return None if value is None else str(value)
