"""The config's adapters when a stage loads: checked, merged, fetched, and beside the options that change a model."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from stagepipe.admission.resolver import parse_fields
from stagepipe.config import hub as hub_client
from stagepipe.config.plan import load_plan
from stagepipe.errors import StartupError
from stagepipe.protocol.request import GenerationRequest
from stagepipe.stages.base import Job
from stagepipe.stages.loading import components
from stagepipe.worker.stage_runner import build_stages, describe
from tests.stages import test_hub
from tests.stages.test_hub import hub  # noqa: F401
from tests.support import omni_checkpoints
from tests.support.adapters import KOHYA, Draft, changed, generate, noise, wan_with_everything
from tests.support.checkpoints import build_lora, tiny
from tests.support.image_checkpoints import StockImages, tiny_images
from tests.support.outside import WITH_KEY, Worker
from tests.support.rounds import Running, count_rows, run_staggered
from tests.support.server import Server, free_port, run_cli, wait_for
from tests.support.steering import POOLS
from tests.support.stock import SMALL, Ours, Stock, levels_apart

PICTURE = SMALL | {"size": "32x32", "num_inference_steps": 2}
CASE = PICTURE | {"num_frames": 1, "guidance_scale": 2.0}
del PICTURE["num_frames"]
ASKED = {"lora": [{"name": "a"}]}
SQUARE = (32, 32)


def listing(path, merge=False, name="a"):
    path = {expert: str(each) for expert, each in path.items()} if isinstance(path, dict) else str(path)
    return {f"lora.adapters.{name}": {"path": path, "merge": merge}}


def options(**values):
    return {f"stages.denoiser.options.{key}": value for key, value in values.items()}


def denoiser_stages(model, preset="wan_t2v", **overrides):
    plan = load_plan(preset, str(model), overrides)
    return [
        bound for pool in plan.pools if "denoiser" in pool.settings.uses[0] for bound in build_stages(pool.settings)
    ]


@pytest.fixture(scope="module")
def everything(tmp_path_factory, wan21):
    """A file with every kind of update, what stock makes with them in its weights, and what it makes without."""
    draft, stock = wan_with_everything(), Stock(wan21)
    with changed(stock.pipeline.transformer, draft.changes):
        expected = stock.frames(**CASE)
    base = stock.frames(**CASE)
    assert levels_apart(expected, base) > 10, "the adapter must matter"
    return draft.save(tmp_path_factory.mktemp("loras") / "a.safetensors"), expected, base


@pytest.mark.parametrize("merge", [False, True])
def test_a_bad_adapter_in_the_config_stops_the_load(wan21, tmp_path, merge):
    path = tmp_path / "a.safetensors"
    for write, problem in (
        (lambda: path.write_bytes(b"no tensors"), "cannot be read"),
        (lambda: Draft().pair("blocks.0.self_attn.q", "", (48, 48)).save(path), "does not fit the layer blocks.0"),
        (lambda: Draft().pair("layers.0.attention.qkv", "", SQUARE).save(path), "matches no layer"),
    ):
        write()
        (bound,) = denoiser_stages(wan21, **listing(path, merge, "ink"))
        with pytest.raises(StartupError, match=f"lora.adapters.ink: {re.escape(str(path))} {problem}"):
            bound.stage.load()


def test_an_image_model_checks_its_adapters_too(tmp_path_factory, tmp_path):
    path = build_lora(tmp_path / "a.safetensors")
    (bound,) = denoiser_stages(tiny_images(tmp_path_factory, "z_image"), "z_image", **listing(path))
    with pytest.raises(StartupError, match=r"lora.adapters.a: .* matches no layer"):
        bound.stage.load()


def test_an_expert_that_the_model_lacks_is_refused_before_loading(wan21, everything):
    with pytest.raises(StartupError, match=r"lora.adapters.a: this model has no expert 'low_noise'"):
        denoiser_stages(wan21, **listing({"low_noise": everything[0]}, merge=True))


def test_another_familys_adapter_is_refused(tmp_path_factory, everything):
    model = omni_checkpoints.tiny(tmp_path_factory, "stable_audio")
    with pytest.raises(StartupError, match=r"lora.adapters.a.*matches no layer of this model"):
        denoiser_stages(model, "stable_audio", **listing(everything[0], merge=True))[0].stage.load()


def test_counting_memory_reads_no_adapter(wan21, tmp_path):
    path = build_lora(tmp_path / "a.safetensors")
    settings = listing(path) | listing(path, True, "b") | listing("acme/styles/c.safetensors", True, "c")
    (bound,) = denoiser_stages(wan21, **settings)
    admission = load_plan("wan_t2v", str(wan21), settings).admission(dict.fromkeys(POOLS, describe([bound])))
    path.unlink()
    stage = type(bound.stage)(dataclasses.replace(bound.stage.context, device=torch.device("meta")))
    stage.load()
    request, _ = admission.resolve(parse_fields(GenerationRequest, CASE | ASKED), None)
    stage.trace(Job("job", request))
    assert request.loras and stage._experts["high_noise"].model.device.type == "meta"


def test_a_merged_adapter_is_in_every_job_and_another_goes_on_top(wan21, everything, tmp_path):
    draft = wan_with_everything()
    draft.tensors |= Draft().pair("blocks.7.self_attn.q", "", SQUARE).tensors
    path, (again, expected, base) = draft.save(tmp_path / "m.safetensors"), everything
    ours = Ours(wan21, **listing(path, True, "m"), **listing(again))
    path.unlink()
    frames, warnings = generate(ours, **CASE)
    assert levels_apart(frames, expected) <= 2
    assert warnings == ["lora: this model lacks 1 of the layers of 'm'; those were ignored: blocks.7.self_attn.q"]
    assert levels_apart(ours.frames(**CASE, lora=[{"name": "a", "scale": -1}]), base) <= 2


def test_each_expert_merges_its_own_file(tmp_path_factory, tmp_path):
    model = tiny(tmp_path_factory, "wan22")
    files = {name: build_lora(tmp_path / f"{name}.safetensors", "original") for name in ("high_noise", "low_noise")}
    hooked, merged = Ours(model, **listing(files)), Ours(model, "wan22_t2v_experts", **listing(files, True))
    expected = hooked.frames(**CASE, **ASKED)
    for expert in files:
        assert levels_apart(hooked.frames(**CASE, lora=[{"name": "a", "expert": expert}]), expected) > 5
    assert levels_apart(merged.frames(**CASE), expected) <= 2

    def identities(preset, **settings):
        return {each for bound in denoiser_stages(model, preset, **settings) for each in bound.stage.identities()}

    plain, with_both = identities("wan22_t2v"), identities("wan22_t2v", **listing(files, True))
    assert plain == identities("wan22_t2v", **listing(files)) < with_both
    assert with_both == identities("wan22_t2v_experts", **listing(files, True))
    swapped = dict(zip(files, reversed(files.values()), strict=True))
    assert identities("wan22_t2v", **listing(swapped, True)) != with_both
    build_lora(files["low_noise"], rank=2)
    assert identities("wan22_t2v", **listing(files, True)) != with_both


def test_flux_merges_into_clip_and_the_transformer(tmp_path_factory, tmp_path):
    model, layer = tiny_images(tmp_path_factory, "flux_dev"), "time_text_embed.timestep_embedder.linear_2"
    clip = Draft().pair(
        "lora_te1_text_model_encoder_layers_0_mlp_fc2", "encoder.layers.0.mlp.fc2", (32, 64), KOHYA, 2.0
    )
    draft, stock = Draft().pair(f"transformer.{layer}", layer, SQUARE), StockImages(model, "flux_dev")
    draft.tensors |= clip.tensors | {f"transformer.{layer}.lora_magnitude_vector": torch.full([32], 3.0)}
    weight = stock.pipeline.transformer.get_submodule(layer).weight.detach()
    draft.changes[f"{layer}.weight"] = (
        3 * torch.nn.functional.normalize(weight + draft.changes[f"{layer}.weight"]) - weight
    )
    ours = Ours(model, "flux", **listing(draft.save(tmp_path / "a.safetensors"), True))
    results, encoder = [stock(**PICTURE)], stock.pipeline.text_encoder
    with changed(stock.pipeline.transformer, draft.changes):
        results.append(stock(**PICTURE))
        with changed(getattr(encoder, "text_model", encoder), clip.changes):
            results.append(stock(**PICTURE))
    assert min(levels_apart(*results[:2]), levels_apart(*results[1:])) > 5, "each part must matter"
    assert levels_apart(ours.frames(**PICTURE), results[2]) <= 2
    for stage in (ours.stages["encoder"], ours.stages["denoiser"]):
        assert len(stage.identities()) == len(stage.components()) + 1


def test_every_kind_of_update_works_offloaded_and_in_a_batch(wan21, everything, monkeypatch):
    monkeypatch.setattr(components, "_check_offload", lambda device: None)
    path, expected, base = everything
    ours = Ours(wan21, numerics="fast", **listing(path), **options(offload=True))
    jobs = [Running(ours, **CASE, **ASKED), Running(ours, **CASE, **ASKED), Running(ours, **CASE)]
    rows = count_rows(ours.stages["denoiser"]._experts["high_noise"].model)
    run_staggered(jobs)
    assert max(rows) == 4
    assert max(map(levels_apart, (job.frames() for job in jobs), (expected, expected, base))) <= 2


@pytest.mark.parametrize("merge", [False, True])
def test_fp8_weights_are_cast_after_a_merge_and_not_under_a_jobs_adapter(wan21, everything, merge):
    stock, changes = Stock(wan21), wan_with_everything().changes
    model = stock.pipeline.transformer
    with changed(model, changes, 1.0 if merge else 0.0):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
        rounded = {name: weight.clone() for name, weight in model.state_dict().items()}
    model = stock.pipeline.transformer = type(model).from_config(model.config)
    model.load_state_dict(rounded)
    with changed(model, changes, 0.0 if merge else 1.0):
        expected = stock.frames(**CASE)
    ours = Ours(wan21, **listing(everything[0], merge), **options(fp8_weights=True))
    assert levels_apart(ours.frames(**CASE, **ASKED), expected) <= 2


def test_a_hub_file_is_fetched_once_by_download_and_never_by_a_job(wan21, everything, monkeypatch):
    (path, expected, _), fetched = everything, []
    monkeypatch.setattr(hub_client, "hub_file", lambda name: fetched.append(name) or path)
    (bound,) = denoiser_stages(wan21, **listing(name := "acme/styles/ink/a.safetensors", True))
    assert any(name in identity for identity in describe([bound]).weights) and fetched == []
    bound.stage.download()
    bound.stage.load()
    assert fetched == [name]
    ours = Ours(wan21, **listing(name))
    fetched.clear()
    assert levels_apart(ours.frames(**CASE, **ASKED), expected) <= 2 and fetched == []


def test_only_the_config_of_a_peft_folder_may_be_missing_from_the_hub(wan21, everything, monkeypatch):
    def hub_file(name):
        if name != "acme/styles/adapter_model.safetensors":
            raise StartupError(f"no file {name}")
        return everything[0]

    monkeypatch.setattr(hub_client, "hub_file", hub_file)
    settings = listing("acme/styles/adapter_model.safetensors") | listing("acme/styles/b.safetensors", name="b")
    with pytest.raises(StartupError, match=r"lora.adapters.b: no file acme/styles/b.safetensors"):
        denoiser_stages(wan21, **settings)[0].stage.download()


@pytest.mark.slow
def test_an_outside_worker_and_pull_fetch_a_peft_folder_from_the_hub(hub, wan21, tmp_path, monkeypatch):  # noqa: F811
    class AnyRevision(test_hub.Hub):
        def do_GET(self):
            self.path = re.sub(
                rf"(/api/models/{test_hub.REPOSITORY})(/revision/main)?(\?|$)", r"\1/revision/v2\3", self.path
            )
            super().do_GET()

        do_HEAD = do_GET

    hub.RequestHandlerClass, stock = AnyRevision, Stock(wan21)
    draft = Draft().pair("base_model.model.blocks.0.attn1.to_v", "blocks.0.attn1.to_v", SQUARE, strength=3.0)
    files = {"ink/adapter_model.safetensors": draft.save(tmp_path / "a.safetensors").read_bytes()}
    for name, content in (files := files | {"ink/adapter_config.json": b'{"r": 4, "lora_alpha": 12}'}).items():
        monkeypatch.setitem(test_hub.FILES, name, content)
    base = stock.frames(**CASE)
    with changed(stock.pipeline.transformer, draft.changes):
        expected = stock.frames(**CASE)
    stages = (
        "stages=[{name: all, uses: [wan.encoder, wan.denoiser, wan.decoder], threads: 1, devices: cpu, replicas: 0}]"
    )
    address, adapter = f"127.0.0.1:{free_port()}", f"{test_hub.REPOSITORY}/ink/adapter_model.safetensors"
    settings = [f"model={wan21}", stages, f"lora.adapters.a={adapter}", f"cluster.listen={address}"]
    flags, env = [word for setting in settings for word in ("--set", setting)], hub.env | WITH_KEY
    assert run_cli("check", "wan_t2v", *flags, env=env).returncode == 0 and not hub.fetched
    elsewhere = {"HF_HUB_CACHE": str(tmp_path / "pulled")}
    assert run_cli("pull", "wan_t2v", *flags, env=env | elsewhere).returncode == 0 and hub.fetched == files.keys()
    server = Server(tmp_path / "server", "wan_t2v", *settings, env=env).start()
    try:
        with Worker(tmp_path / "worker", address, "all", env=env) as worker:
            worker.wait_joined(server)
            hub.fetched.clear()
            frames = server.wait_healthy().frames(**CASE, **ASKED)
    finally:
        server.kill_all()
    assert levels_apart(frames, expected) <= 2 < levels_apart(frames, base) and not hub.fetched


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_that_split_a_pass_take_every_kind_of_update(wan21, everything, tmp_path):
    draft = wan_with_everything().pair("blocks.0.self_attn.o", "", SQUARE)
    draft.tensors["blocks.0.self_attn.o.dora_scale"] = torch.full([32, 1], 2.0)
    draft.tensors |= {
        "blocks.0.ffn.0.lokr_w1": noise("left", 4, 4),
        "blocks.0.ffn.0.lokr_w2": 0.1 * noise("right", 16, 8),
    }
    paths, case = (draft.save(tmp_path / "a.safetensors"), everything[0]), CASE | {"size": "128x64"}
    alone = Ours(wan21, **listing(paths[0]), **listing(paths[1], True, "m"))
    settings = [f"model={wan21}", "numerics=reference", "stages.denoiser.parallel.ulysses=2"]
    settings += [f"lora.adapters={{a: {paths[0]}, m: {{path: {paths[1]}, merge: true}}}}"]
    settings += [f"stages.{pool}.{setting}" for pool in alone.stages for setting in ("threads=1", "devices=cpu")]
    server = Server(tmp_path / "server", "wan_t2v", *settings).start()
    try:
        wait_for(lambda: server.health()["status"] == "healthy", 400, "health")
        results = [server.frames(**fields) for fields in (case | ASKED, case)]
    finally:
        server.kill_all()
    np.testing.assert_equal(results, [alone.frames(**fields) for fields in (case | ASKED, case)])
    assert levels_apart(*results) > 10, "the adapter must matter"
