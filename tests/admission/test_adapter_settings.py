"""Adapters in the config: their paths, their defaults, merging, and what is listed. No weights are read here."""

import msgspec
import pytest
from msgspec.structs import replace

from stagepipe.config import loras
from stagepipe.config.plan import load_plan
from stagepipe.errors import ConfigError, StartupError
from stagepipe.protocol.inputs import MediaFacts
from stagepipe.protocol.request import GenerationRequest, Lora, LoraFile
from stagepipe.protocol.rules import ModelRules
from tests.admission.test_admission import CLIP, pool, refusal, resolve

RULES = ModelRules(
    defaults=replace(CLIP, guidance_scale=5, negative_prompt="dull", flow_shift=3, sampler="unipc", boundary_ratio=0.9),
    tasks=("text-to-video", "image-to-video"),
    samplers=("unipc", "euler_linear"),
    experts=("high_noise", "low_noise"),
    takes_lora=True,
    optional=("sigmas",),
)
HIGH, LOW = "owner/repo/v1.1/high.safetensors", "owner/repo/v1.1/low.safetensors"
FAST = {"path": {"high_noise": HIGH, "low_noise": LOW}, "defaults": {"num_inference_steps": 2, "guidance_scale": 1}}
INK = {"path": "owner/repo/ink.safetensors", "defaults": {"guidance_scale": 7, "size": "32x32"}}


def plan_with(adapters, **overrides):
    return load_plan("synthetic", overrides={"lora.adapters": adapters, **overrides})


def admitting(adapters, rules=RULES, **overrides):
    plan = plan_with(adapters, **overrides)
    return plan.admission({"encoder": pool(), "denoiser": pool(rules), "decoder": pool()})


def sampling(admission, **fields):
    job, _ = resolve(admission, **fields)
    return job.num_inference_steps, job.guidance_scale, job.flow_shift


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_path_is_a_file_a_peft_folder_a_hub_id_or_one_for_each_expert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "a/b/c.safetensors", "one/x.safetensors", "one/._x.safetensors")
    touch(tmp_path, "peft/adapter_model.safetensors", "peft/optimizer.safetensors")
    paths = {
        "a/b/c.safetensors": str(tmp_path / "a/b/c.safetensors"),
        "one": str(tmp_path / "one/x.safetensors"),
        "peft": str(tmp_path / "peft/adapter_model.safetensors"),
        HIGH: HIGH,
    }
    for given, path in paths.items():
        for entry, expert in ((given, None), ({"low_noise": given}, "low_noise")):
            expected = (LoraFile(name="x", path=path, scale=1, expert=expert),)
            assert plan_with({"x": entry}).loras.listed == plan_with({"x": {"path": entry}}).loras.listed == expected
    for mistyped in (
        "a/b/d.safetensors",
        "a/bb/c.safetensors",
        "./x/y/z.safetensors",
        "x/y/../z.safetensors",
        "x/y.safetensors",
    ):
        with pytest.raises(ConfigError, match=f"there is no {mistyped}"):
            plan_with({"x": mistyped})


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "x: names no file"),
        ({"merge": True}, "x.path: is required"),
        ({"path": HIGH, "default": {}}, "did you mean 'defaults'"),
        ({"path": HIGH, "merge": "perhaps"}, "x.merge: expected true or false"),
        ({"path": HIGH, "defaults": {"guidance_scale": -1}}, "x.defaults.guidance_scale: expected"),
        ({"path": HIGH, "defaults": {"lora": {"name": "x"}}}, "cannot name adapters"),
    ],
)
def test_a_bad_entry_is_named(entry, problem):
    with pytest.raises(ConfigError, match=problem):
        plan_with({"x": entry})


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("defaults", [{"sampler": "ddim"}, {"true_cfg_scale": 4}, {"sigmas": [0.5, 1]}, {"width": 1}])
def test_defaults_that_the_model_cannot_run_stop_the_start(defaults, merge):
    with pytest.raises(StartupError, match=rf"lora\.adapters\.x\. {next(iter(defaults))}"):
        admitting({"x": {"path": HIGH, "defaults": defaults, "merge": merge}})


def test_defaults_past_a_limit_get_a_notice_and_a_model_without_adapters_merges_none():
    (notice,) = admitting({"x": {"path": HIGH, "defaults": {"num_frames": 999}}}).notices
    assert "lora.adapters.x will be refused. num_frames" in notice
    with pytest.raises(StartupError, match="takes no adapters"):
        admitting({"x": {"path": HIGH, "merge": True}}, replace(RULES, takes_lora=False))


def test_an_adapters_defaults_lie_between_the_configs_and_the_request():
    admission = admitting({"fast": FAST, "ink": INK}, defaults={"num_inference_steps": 9, "flow_shift": 6})
    fast, ink = Lora(name="fast"), Lora(name="ink")
    assert sampling(admission) == sampling(admission, lora=replace(fast, scale=0)) == (9, 5, 6)
    assert sampling(admission, lora=fast) == sampling(admission, lora=Lora(path=LOW)) == (2, 1, 6)
    assert sampling(admission, lora=fast, num_inference_steps=3) == (3, 1, 6)
    assert (sampling(admission, lora=[fast, ink]), sampling(admission, lora=[ink, fast])) == ((2, 7, 6), (2, 1, 6))
    pictured, _ = admission.resolve(GenerationRequest(prompt="a cat", lora=ink), {"image": MediaFacts(400, 100)})
    assert (pictured.width, pictured.height) == (64, 16)
    assert refusal(admission, lora=Lora(path="owner/repo/other.safetensors")).code == "lora_not_found"


def test_a_default_adapter_brings_its_defaults_until_a_request_names_others():
    admission = admitting({"fast": FAST}, defaults={"num_inference_steps": 9, "lora": {"name": "fast"}})
    assert (sampling(admission), sampling(admission, lora=[])) == ((2, 1, 3), (9, 5, 3))
    assert admission.defaults["num_inference_steps"] == admission.default_job.num_inference_steps == 2


def test_a_remix_finds_the_same_files_on_the_hub():
    admission = admitting({"twin": {"path": HIGH, "merge": True}, "fast": FAST})
    job, _ = resolve(admission, lora=Lora(name="fast", scale=0.5))
    again, warnings = admission.resolve(msgspec.convert(job.asked_again(), GenerationRequest))
    assert [file.path for file in job.loras] == [HIGH, LOW]
    assert (again, warnings) == (job, [])


def test_a_merged_adapter_sets_every_jobs_defaults_and_is_never_applied_again():
    adapters = {"fast": FAST | {"merge": True}, "ink": INK}
    admission, workers = admitting(adapters), plan_with(adapters).pools[1].settings
    assert [(file.path, file.expert) for file in workers.merged_adapters] == [(HIGH, "high_noise"), (LOW, "low_noise")]
    assert (admission.defaults["num_inference_steps"], admission.defaults["guidance_scale"]) == (2, 1)
    plain = resolve(admission, seed=1)
    assert plain[0].loras == ()
    for named in ([], Lora(name="fast"), Lora(path=LOW, expert="low_noise")):
        assert resolve(admission, seed=1, lora=named) == plain
    both, _ = resolve(admission, lora=[Lora(name="ink"), Lora(name="fast")])
    assert ([file.name for file in both.loras], both.num_inference_steps, both.guidance_scale) == (["ink"], 2, 7)
    for impossible in (Lora(name="fast", scale=0), Lora(name="fast", expert="low_noise")):
        assert "merged" in str(refusal(admission, lora=impossible))


def test_a_merged_file_is_not_applied_again_under_its_name_in_a_folder(tmp_path):
    touch(tmp_path, "loras/x.safetensors", "loras/y.safetensors")
    (tmp_path / "link").symlink_to(tmp_path / "loras")
    merged = {"fast": {"path": str(tmp_path / "link/x.safetensors"), "merge": True}}
    catalogue = plan_with(merged, **{"lora.folders": [str(tmp_path / "loras")]}).loras
    assert [file.name for file in catalogue.find([Lora(name="x"), Lora(name="y")])] == ["y"]


def test_the_adapters_in_folders_are_listed_by_names_that_work(tmp_path, monkeypatch):
    folder = tmp_path / "loras"
    touch(folder, "b.safetensors", "a.v2.safetensors", "wan/c.safetensors", "peft/adapter_model.safetensors")
    touch(
        folder, "._b.safetensors", "notes.txt", ".cache/d.safetensors", "\udcff.safetensors", "../private.safetensors"
    )
    (folder / "link.safetensors").symlink_to(tmp_path / "private.safetensors")
    (folder / "loop.safetensors").symlink_to(folder / "loop.safetensors")
    catalogue = plan_with({"ink": INK}, **{"lora.folders": [str(folder)]}).loras
    assert catalogue.names == ["ink", "a.v2", "b", "peft", "wan/c"]
    assert len({catalogue.find([Lora(name=name)])[0].path for name in catalogue.names}) == 5
    admission = admitting({}, **{"lora.folders": [str(folder)]})
    for name in ("._b", "link", "loop"):
        assert refusal(admission, lora=Lora(name=name)).code == "lora_not_found"

    touch(folder, *(f"many/{number}.safetensors" for number in range(30)))
    assert len(catalogue.names) == 35
    monkeypatch.setattr(loras, "_MOST_ENTRIES", 20)
    assert {"a.v2", "b"} < set(catalogue.names) and len(catalogue.names) < 20
