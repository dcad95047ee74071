"""Fitting the card, from config files with the real models' shapes."""

import dataclasses
import json
import re

import pytest

from stagepipe import ConfigError, RequestError
from stagepipe.cli.check import counts_of
from stagepipe.config.devices import planned_cards
from stagepipe.config.fitting import fit_together
from stagepipe.config.plan import load_plan
from stagepipe.config.sharing import placed_together
from stagepipe.engine.memory_fit import fitted
from stagepipe.engine.served_model import ServedModel
from stagepipe.planner.sources import load_profile
from stagepipe.protocol.request import GenerationRequest
from stagepipe.worker.stage_runner import build_stages
from tests.cli.test_cli import invoke
from tests.support.checkpoints import tiny
from tests.support.real_shapes import MODELS, write_configs

GIB = 2**30
ENCODER, EXPERT, BLOCKS = "offload the text encoder", "hold one expert at a time", "offload the transformer's blocks"
HOST = "hand off through host memory"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_configs(tmp_path_factory.mktemp("wan"), MODELS["wan21_1_3b"])


@pytest.fixture(scope="module")
def checked(folder):
    """The result of a `check`, and the counts that it made, which take seconds and hold for any card."""
    made = []

    def count_and_keep(plan):
        made.append(counts_of(plan))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagepipe.cli.check.counts_of", count_and_keep)
        return invoke("check", "wan_t2v", "--model", folder, "--gpus", 1, "--gpu-memory", "16GB", "--json"), made[0]


@pytest.fixture(scope="module")
def counts(checked):
    return checked[1]


@pytest.fixture
def fit(folder, counts):
    def on(gigabytes, gpus=1, *settings):
        return fit_together([(load_plan("wan_t2v", str(folder), settings, planned_cards(gpus, gigabytes)), counts)])[0]

    return on


def taken(fit):
    return [measure.partition(" (")[0] for measure in fit.measures]


def facts_of(counts):
    return {name: count.facts for name, count in counts.items()}


def test_check_says_that_the_default_preset_fits_16_gb_and_how(checked):
    result, _ = checked
    report = json.loads(result.stdout)
    (card,) = report["devices"]
    assert result.exit_code == 0 and report["fits"] is True
    assert (card["name"], card["capacity_bytes"]) == ("cuda:0", 16 * GIB) and 10 * GIB < card["peak_bytes"] < 11 * GIB
    assert report["measures"] == [f"{ENCODER} (stages.encoder.options.offload=true)"]


@pytest.mark.parametrize(
    ("gigabytes", "measures"),
    [(80, []), (24, []), (16, [ENCODER]), (9, [ENCODER, BLOCKS]), (7.6, [ENCODER, BLOCKS, HOST])],
)
def test_measures_are_taken_in_order_and_only_as_far_as_needed(fit, gigabytes, measures):
    assert fit(gigabytes).fits and taken(fit(gigabytes)) == measures


def test_only_the_stages_on_a_full_card_take_measures(fit):
    assert fit(12, 3).fits and taken(fit(12, 3)) == []
    assert fit(12, 2).fits and taken(fit(12, 2)) == [ENCODER]


@pytest.mark.parametrize("gigabytes", [2, 6, 7])
def test_every_piece_of_advice_in_a_refusal_works(fit, gigabytes):
    refused = fit(gigabytes)
    assert not refused.fits and f"cuda:0 has {gigabytes}.00 GiB and needs 7." in refused.refusal()
    ways = [re.findall(r"--set ([^\s,]+)", line) for line in refused.refusal().splitlines() if "--set" in line]
    checkable = [settings for settings in ways if "options" not in settings[0]]  # Those take a count of their own.
    assert checkable and all(fit(gigabytes, 1, *settings).fits for settings in checkable)
    assert fit(float(re.search(r"a card of ([0-9.]+) GiB", refused.refusal())[1]) + 0.01).fits


def test_manual_takes_no_measures(fit):
    manual = fit(16, 1, "memory=manual")
    assert not manual.fits and manual.measures == [] and "--set memory=auto" in manual.refusal()


def test_two_pipelines_share_a_card(folder, counts):
    plans = placed_together([load_plan("wan_t2v", str(folder), cards=planned_cards(1, 40))] * 2)
    fits = fit_together([(plan, counts) for plan in plans])
    assert all(fit.fits for fit in fits) and [taken(fit) for fit in fits] == [[ENCODER], []]


def test_a_request_that_cannot_fit_is_told_the_largest_that_would(fit, counts):
    admission = fit(16).fitted_plan().admission(facts_of(counts))
    with pytest.raises(RequestError, match=r"1280x720 with 81 frames needs 16\.\d\d GiB .* has 16\.00") as refused:
        admission.resolve(GenerationRequest(prompt="a", size="1280x720"))
    width, height = map(int, re.search(r"the largest that fits is (\d+)x(\d+)", str(refused.value)).groups())
    assert refused.value.code == "exceeds_memory" and width > 832
    assert admission.resolve(GenerationRequest(prompt="a", width=width, height=height))[0].width == width
    with pytest.raises(RequestError, match="largest that fits"):
        admission.resolve(GenerationRequest(prompt="a", width=width + 32, height=height + 16))


def test_measures_reach_the_stages_and_keep_checkpoints_valid(fit, counts):
    plain, tight = (fit(gigabytes).fitted_plan() for gigabytes in (80, 7.6))
    assert [build_stages(pool.settings)[0].stage.context.options.offload for pool in tight.pools[:2]] == [True, True]
    assert [plan.pools[1].settings.output_connectors for plan in (plain, tight)] == [("cuda_ipc", "shm"), ("shm",)]
    assert ServedModel(plain, facts_of(counts)).fingerprint == ServedModel(tight, facts_of(counts)).fingerprint


def test_a_gpu_warms_up_at_the_default_shape(fit, counts):
    model = ServedModel(fit(24).fitted_plan(), facts_of(counts))
    on_gpu, on_cpu = model.warm_up_on("cuda:0"), model.warm_up_on("cpu")
    assert (on_gpu.width, on_gpu.height, on_gpu.num_frames, on_gpu.num_inference_steps) == (832, 480, 81, 2)
    assert (on_cpu.width, on_cpu.num_frames) == (32, 5)


def test_the_published_profile_has_the_counted_weights(counts):
    for stage in load_profile("wan21_1_3b").stages:
        assert 0 <= counts[stage.name].stages[0].footprint.weight_bytes / GIB - stage.weights_gb < 0.1


def test_one_expert_is_held_before_blocks_are_offloaded_and_the_users_setting_wins(tmp_path_factory):
    def measures_as_the_card_shrinks(*settings):
        model, small = str(tiny(tmp_path_factory, "wan22")), ["defaults.size=32x32", "defaults.num_frames=1"]
        plan = load_plan("wan22_t2v", model, [*small, *settings], planned_cards(1, None))
        counts, seen = counts_of(plan), []
        (budget,) = (fit := fit_together([(plan, counts)])[0]).budgets()
        while fit.fits:
            card = dataclasses.replace(plan.cards[0], memory_mib=(budget.peak_bytes(fit.job) - 1) / 2**20)
            (budget,) = (fit := fit_together([(dataclasses.replace(plan, cards=(card,)), counts)])[0]).budgets()
            seen.append(taken(fit))
        return [measures for measures in seen if HOST not in measures]

    # Offloading keeps two of each expert's three blocks here, so it saves less than holding one expert does.
    assert measures_as_the_card_shrinks() == [[ENCODER], [ENCODER, EXPERT]]
    own = ["stages.encoder.options.offload=false", "stages.denoiser.options.swap_experts=false"]
    assert measures_as_the_card_shrinks(*own) == [[BLOCKS]]


def test_check_exits_2_and_says_which_stages_it_could_not_trace():
    result = invoke("check", "synthetic", "--set", "stages.denoiser.devices=cuda:0", "--gpu-memory", "100MiB")
    assert result.exit_code == 2 and "is valid" not in result.stdout and "cuda:0 has 0.10 GiB" in result.stderr
    assert "only the weights of synthetic.denoiser are counted" in result.stdout


def test_check_gives_no_verdict_on_cards_of_unknown_size():
    report = json.loads(invoke("check", "wan_t2v", "--model", "demo", "--gpus", 2, "--json").stdout)
    assert report["fits"] is None and [card["capacity_bytes"] for card in report["devices"]] == [None, None]


def test_plan_takes_a_config_and_check_takes_what_it_wrote(tmp_path):
    arguments = ("--gpus", 2, "--gpu-memory", "1.2GB")
    result = invoke("plan", "wan_t2v", "--model", "demo", "--jobs", 8, *arguments, "-o", tmp_path / "out.yaml")
    assert "Verdict: split. The monolith needs 1." in result.stdout and "JOBS/S" not in result.stdout
    assert "--gpus N" in invoke("check", tmp_path / "out.yaml", env={"PATH": ""}).stderr
    assert "It fits at 64x64" in invoke("check", tmp_path / "out.yaml", *arguments).stdout
    assert "need a profile" in invoke("plan", "wan_t2v", "--model", "demo", "--gpus", 1, "--rate", 1).stderr


def test_plan_gives_no_verdict_on_memory_that_it_does_not_know():
    result = invoke("plan", "wan21_14b_i2v", "--gpus", 1, "--gpu-memory", 24)
    assert result.exit_code == 2 and "does not fit" in result.stderr and "Verdict" not in result.stdout
    assert "only if that layout fits" in invoke("plan", "wan21_14b_i2v", "--gpus", 1, "--gpu-memory", 48).stdout


@pytest.mark.slow
async def test_a_launch_counts_in_another_process(folder, caplog):
    def plan(gigabytes, model=folder, *settings):
        return load_plan("wan_t2v", str(model), settings, planned_cards(1, gigabytes))

    (fitting,) = await fitted([plan(16)])
    assert fitting.pools[0].settings.fitted_options == {"wan.encoder": {"offload": True}} and fitting.budgets
    with pytest.raises(ConfigError, match=r"(?s)does not fit.*memory=manual"):
        await fitted([plan(1, "demo")])
    for left_alone in (plan(1, "demo", "memory=manual"), plan(1, "demo", "stages.decoder.uses=nothing")):
        assert (await fitted([left_alone]))[0] is left_alone
    assert "was not counted" in caplog.text and "unknown stage 'nothing'" in caplog.text


@pytest.mark.slow
def test_ti2v_fits_24_gb(tmp_path):
    plan = load_plan("wan_ti2v", str(write_configs(tmp_path, MODELS["wan22_ti2v_5b"])), cards=planned_cards(1, 24))
    (fit,) = fit_together([(plan, counts_of(plan))])
    assert (fit.job.width, fit.job.num_frames) == (1280, 121) and fit.fits and taken(fit) == [ENCODER]
