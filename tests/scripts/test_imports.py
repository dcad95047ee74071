"""Few scripts run in CI, so a renamed name would otherwise show only when somebody next measures."""

import importlib
import pkgutil

import scripts


def test_every_script_finds_what_it_imports():
    names = [module.name for module in pkgutil.walk_packages(scripts.__path__, "scripts.")]
    ours = [name for name in names if ".peers." not in name]  # Those need the `bench` extra.
    assert "scripts.bench.demo" in ours
    assert [name for name in ours if not importlib.import_module(name).__doc__] == []
