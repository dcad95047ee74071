import re

import pytest

from stagepipe import ConfigError
from stagepipe.config.plan import load_plan
from stagepipe.config.presets import DEMO_MODEL, presets

GOOD = """\
model: demo
defaults:
  negative_prompt: déjà vu
stages:
  - name: encoder
    uses: wan.encoder
  - name: denoiser
    uses: wan.denoiser
    replicas: 2
    input: {credits: 3}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_plan(str(tmp_path / "my.yaml"), overrides=overrides)

    return load


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("replicas: 2", "replcas: 2", "my.yaml:9: stages.denoiser.replcas: unknown key; did you mean 'replicas'?"),
        ("replicas: 2", "replicas: -1", "my.yaml:9: stages.denoiser.replicas: expected an integer that is at least 0"),
        ("replicas: 2", "replicas: two", "got 'two'"),
        ("replicas: 2", "replicas: 1.5", "my.yaml:9: stages.denoiser.replicas"),
        ("    replicas: 2", "    uses: other", "my.yaml:9: stages.1.uses: duplicate key; it is also set at"),
        ("    replicas: 2", "\treplicas: 2", "my.yaml:9: a tab is not allowed here; use spaces: '\\treplicas: 2'"),
        ("model: demo", "model:\u00a0demo", "my.yaml:1: a no-break space"),
        ("model: demo", "access: {image_hosts: ['https://a.example']}", "expected HOST or HOST:PORT"),
        ("credits: 3", "credit: 3", "my.yaml:10: stages.denoiser.input.credit: unknown key; did you mean 'credits'?"),
        ("credits: 3", "connector: cuda_ipc", "my.yaml:10: stages.denoiser.input.connector: cuda_ipc needs"),
        ("name: denoiser", "name: encoder", "my.yaml:7: stages.encoder.name: there is already a stage named"),
        ("    uses: wan.encoder\n", "", "my.yaml:5: stages.encoder.uses: is required"),
        (
            "replicas: 2",
            "replicas: 2\n    devices: [cpu]",
            "my.yaml:10: stages.denoiser.devices: lists 1 devices for 2",
        ),
        ("replicas: 2", "devices: gpu0", "expected 'cpu', 'cuda:N' or a GPU's UUID, got 'gpu0'"),
        ("model: demo", "model: ./nowhere", "my.yaml:1: model: there is no folder ./nowhere"),
        ("model: demo", "numerics: exact", "numerics: expected 'fast' or 'reference', got 'exact'"),
        ("model: demo", "model: &loop [*loop]", "does an alias refer to itself?"),
        (GOOD, "", "my.yaml:1: expected a mapping with a 'stages' list"),
        (GOOD, "stages: []", "stages: expected a list that is not empty"),
    ],
)
def test_a_mistake_is_named_by_file_line_and_key(load, old, new, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match=re.escape(expected)):
        load(GOOD.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_the_same(load, encoding, newline):
    assert load(GOOD.replace("\n", newline).encode(encoding)).config == load(GOOD).config


def test_a_legacy_encoding_is_refused_rather_than_guessed(load):
    with pytest.raises(ConfigError, match=r"my\.yaml:3: not UTF-8"):
        load(GOOD.encode("cp1252"))


def test_scalars_are_read_by_the_schema(load):
    text = GOOD.replace("déjà vu", "no\n  guidance_scale: 1e-3").replace("replicas: 2", "replicas: 010")
    config = load(text + "revision: 0123456\n").config
    assert (config.defaults.negative_prompt, config.defaults.guidance_scale) == ("no", 0.001)
    assert (config.stages[1].replicas, config.revision) == (10, "0123456")


def test_anchors_and_merges_work(load):
    plan = load("stages:\n- &base {name: a, uses: x, threads: 3}\n- {<<: *base, name: b}")
    assert [(pool.name, pool.settings.threads) for pool in plan.pools] == [("a", 3), ("b", 3)]


def test_set_beats_the_file(load):
    overrides = ["stages.denoiser.devices=[cpu, cpu, cpu]", "stages.denoiser.replicas=null", "limits.max_steps=7"]
    plan = load(GOOD, *overrides, "stages.encoder.options.word=a: b # c")
    assert (plan.pools[1].devices, plan.config.limits.max_steps) == (("cpu",) * 3, 7)
    assert plan.pools[0].settings.options == {"word": "a: b # c"}


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("stages.denoizer.replicas=2", "there is no stage 'denoizer'; did you mean 'denoiser'?"),
        ("stages.denoiser.replicas=0", "--set stages.denoiser.replicas: stages.denoiser.replicas: 0 leaves the pool"),
        ("limit.max_steps=1", "--set limit.max_steps: limit: unknown key; did you mean 'limits'?"),
        ("model.name=x", "model is not a mapping"),
        ("numerics", "expected dotted.key=value"),
        ("aliases=[a", "--set aliases: "),
    ],
)
def test_a_bad_set_names_the_flag(load, assignment, expected):
    with pytest.raises(ConfigError, match=re.escape(expected)):
        load(GOOD, assignment)


@pytest.mark.parametrize(
    "url", ["postgresql://me:hunter2@db/x", f"postgres://me:hunter2{'@' * 90}db", "postgres://db?password=hunter2&a=b"]
)
@pytest.mark.parametrize(
    "assignment", ["store=URL", "store.lease_s=URL", "store.database=[URL", "store.database=['URL']", "store URL"]
)
def test_a_misplaced_database_url_is_quoted_without_its_password(load, assignment, url):
    with pytest.raises(ConfigError) as refusal:
        load(GOOD, assignment.replace("URL", url))
    assert "hunter2" not in str(refusal.value)


def test_a_model_folder_is_found_beside_the_config(load, tmp_path):
    (tmp_path / "weights").mkdir()
    assert load(GOOD.replace("demo", "weights")).pools[0].settings.model == str(tmp_path / "weights")
    assert load(GOOD.replace("demo", str(tmp_path / "weights"))).served_name == "weights"


def test_the_model_flag_drops_the_other_models_revision(load, tmp_path):
    load(GOOD.replace("demo", "acme/wan\nrevision: v2"))
    settings = load_plan(str(tmp_path / "my.yaml"), "demo").pools[0].settings
    assert (settings.model, settings.revision) == (str(DEMO_MODEL), None)


@pytest.mark.parametrize("name", presets())
def test_presets_name_their_pools_alike(name):
    denoisers = ["high_noise", "low_noise"] if name.endswith("experts") else ["denoiser"]
    first, extra = ["rewriter"] * name.endswith("enhanced"), ["interpolator"] * name.endswith("interpolated")
    assert [pool.name for pool in load_plan(name).pools] == [*first, "encoder", *denoisers, "decoder", *extra]
