"""Values as people are used to writing them in other tools, and hints for keys that are wrong."""

from types import SimpleNamespace

import pytest

from stagepipe import ConfigError
from stagepipe.config.devices import planned_cards
from stagepipe.config.plan import load_plan
from stagepipe.config.secrets import configured_keys
from stagepipe.protocol.request import Settings
from tests.admission.test_admission import admission, pictures, resolve


def plan(*settings):
    return load_plan("demo", overrides=settings, cards=planned_cards(8, 80))


def problem(*settings):
    with pytest.raises(ConfigError) as caught:
        configured_keys(plan(*settings))
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("retention.max_bytes", "20GiB", 20 * 2**30),
        ("retention.max_bytes", "1.1 GB", 1_100_000_000),
        ("cache.max_bytes", "512Mi", 2**29),
        ("limits.max_upload_bytes", "0.1KiB", 102),
        ("limits.max_upload_bytes", "1e3", 1000),
        ("retention.max_age_s", "7d", 604_800),
        ("timeouts.step_s", "5m", 300),
        ("timeouts.heartbeat_s", "1500 ms", 1.5),
        ("defaults.seconds", "5s", 5),
        ("defaults.negative_prompt", "7d", "7d"),
        ("defaults.negative_prompt", "$HOME for ${5}", "$HOME for ${5}"),
        ("defaults.output_format", "JPG", "jpeg"),
    ],
)
def test_a_value_is_read_in_the_units_of_its_key(key, text, value):
    section, name = key.split(".")
    assert getattr(getattr(plan(f"{key}={text}").config, section), name) == value


@pytest.mark.parametrize("setting", ["retention.max_bytes=7d", "retention.max_age_s=20GiB", "timeouts.step_s=soon"])
def test_a_unit_of_another_kind_is_refused_with_an_example(setting):
    assert "a unit may follow the number, as in" in problem(setting)


def test_a_count_has_no_unit():
    assert "expected an integer" in problem("limits.max_frames=1k")


@pytest.mark.parametrize(("word", "dtype"), [("bf16", "bfloat16"), ("FP16", "float16"), ("fp32", "float32")])
def test_short_names_of_dtypes(word, dtype):
    assert plan(f"stages.denoiser.dtype={word}").pools[1].settings.dtype == dtype


@pytest.mark.parametrize(
    ("settings", "cards"),
    [
        (["devices=[0, 1]"], [0, 1]),
        (["devices=0,2"], [0, 2]),
        (["devices=cuda:1, cuda:2"], [1, 2]),
        (["devices=3", "replicas=2"], [3, 3]),
        (["devices=cuda:0-7"], range(8)),
        (["devices=[0-1, 'cuda:5']"], [0, 1, 5]),
        (["devices=cuda:0-7", "parallel.guidance=2"], [0, 2, 4, 6]),
    ],
    ids=str,
)
def test_cards_by_number_and_range(settings, cards):
    denoiser = plan(*(f"stages.denoiser.{setting}" for setting in settings)).pools[1]
    assert denoiser.devices == tuple(f"cuda:{index}" for index in cards)


def test_python_callers_can_give_cards_as_integers():
    loaded = load_plan("demo", overrides={"stages.denoiser.devices": [0, 1]}, cards=planned_cards(2, 80))
    assert loaded.pools[1].devices == ("cuda:0", "cuda:1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["devices=cuda:7-0"], "write the lower number first"),
        (["devices=cuda:0-8"], "cuda:8 does not name one visible GPU"),
        (["devices=cuda:0-3", "replicas=2"], "lists 4 devices for 2 replicas"),
        (["devices=cuda:0-2", "parallel.guidance=2"], "is 3 cards, but each replica takes 2"),
    ],
    ids=str,
)
def test_a_range_that_does_not_fit(settings, message):
    assert message in problem(*(f"stages.denoiser.{setting}" for setting in settings))


def test_variables_in_paths_and_models(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("secret")
    (tmp_path / "$KEYS").write_text("literal")
    for name, value in {"KEYS": str(tmp_path), "MODEL": "demo", "OWNER": "someone", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    assert configured_keys(plan("access.api_key_file=${KEYS}/key"))[0] == b"secret"
    assert configured_keys(plan(f"access.api_key_file={tmp_path}/$KEYS"))[0] == b"literal"
    by_variable = plan("model=${MODEL}")
    assert (by_variable.served_name, by_variable.pools[0].settings.model) == ("demo", plan().pools[0].settings.model)
    adapter = plan("lora.adapters.ink=${OWNER}/ink/ink.safetensors").loras.listed[0]
    assert adapter.path == "someone/ink/ink.safetensors"
    assert "the environment variable UNSET_HERE is not set" in problem("access.api_key_file=${UNSET_HERE}/key")
    assert "${EMPTY} is empty in this environment" in problem("lora.folders=['${EMPTY}']")


@pytest.mark.parametrize(
    ("setting", "hint"),
    [
        ("defaults.steps=4", "did you mean 'num_inference_steps'?"),
        ("defaults.duration=4", "did you mean 'seconds'?"),
        ("defaults.Seed=4", "did you mean 'seed'?"),
        ("defaults.negative=ugly", "did you mean 'negative_prompt'?"),
        ("defaults.guidance=4", "did you mean 'guidance_scale'?"),
        ("port=8000", "this is a flag of `stagepipe launch`: --port"),
        ("state-dir=here", "this is a flag of `stagepipe launch`: --state-dir"),
        ("replicas=2", "'replicas' belongs under stages.NAME"),
        ("max_queued_jobs=2", "'max_queued_jobs' belongs under limits"),
        ("stages.denoiser.numerics=fast", "'numerics' belongs at the top level"),
        ("gpus=2", "choose from model, "),
    ],
)
def test_a_wrong_key_gets_the_right_hint_or_none(setting, hint):
    assert f"unknown key; {hint}" in problem(setting)


def test_the_configs_defaults_take_what_requests_take():
    admitting = admission(pictures(), Settings(aspect_ratio="4:1", seed=-1))
    first, second = (resolve(admitting)[0] for _ in range(2))
    assert (first.width, first.height) == (128, 32) and first.seed != second.seed
    assert resolve(admitting, size="8x16")[0].width == 8
    assert resolve(admitting, aspect_ratio="1:4")[0].width == 32


def test_a_variable_can_name_the_rewriters_model(tmp_path, monkeypatch):
    from stagepipe.stages.extra.rewriter_model import LanguageModel

    def folder_of(name):
        return LanguageModel(SimpleNamespace(search_folders=(tmp_path,)), name, None, "")._own_folder

    monkeypatch.setenv("WRITER", "small")
    for name in ("small", "$WRITER"):
        (tmp_path / name).mkdir()
    assert (folder_of("${WRITER}").name, folder_of("$WRITER").name) == ("small", "$WRITER")
