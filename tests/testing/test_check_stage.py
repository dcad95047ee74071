import math

import pytest
import torch

from stagepipe import ConfigError, RequestError
from stagepipe.testing import StageCheckError, check_stage
from stagepipe.testing.differences import between


def check(name):
    """In the place of the synthetic decoder."""
    overrides = {"stages.decoder.uses": f"tests.testing.faulty:{name}", "stages.decoder.options": {}}
    return check_stage("synthetic", "decoder", overrides=overrides)


def test_a_sound_stage_is_resumed_after_every_step_but_the_last():
    threads = torch.get_num_threads()
    assert check("Sound") == (4, 3)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("Unseeded", "not_deterministic", "another fresh instance: outputs[0].latent differs in 1024 of 1024 values"),
        ("SeededById", "not_deterministic", "outputs[0].latent differs"),
        ("ChangesItsInput", "input_changed", "after step 1: inputs[0].latent differs in 3 of 1024 values"),
        ("KeepsLateHistoryInScratch", "resume_differs", "after step 3 of 4: outputs[0].latent differs in 1024 of"),
        ("NeedsItsStart", "resume_differs", "after step 1 of 4: KeyError: 'stride'"),
        ("SavesAnObject", "resume_differs", "saving the state after step 1: PayloadError: generator: a payload holds"),
        ("RemembersTheFirstJob", "state_leaks", "after another job: outputs[0].latent differs in 1024 of 1024 values"),
        ("RemembersTheWarmUp", "state_leaks", "after the warm-up: outputs[0].latent differs"),
        ("KeepsTheJobInHand", "state_leaks", "take turns step by step: outputs[0].latent differs"),
        ("WarnsOnce", "state_leaks", "after another job: warnings has 0 items, not 1"),
        ("RemembersInItsClass", "jobs_alike", "two different jobs gave the same result"),
    ],
)
def test_a_planted_fault_is_named(name, code, message):
    with pytest.raises(StageCheckError) as caught:
        check(name)
    assert caught.value.code == code
    assert str(caught.value).startswith(f"tests.testing.faulty:{name}: ") and message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CountsChunksOnItself", r"take turns step by step: outputs\[1\].media.frames differs"),
        ("InvertsLaterChunksInPlace", r"after step 2: inputs\[1\].media.frames differs"),
    ],
)
def test_a_fault_after_a_stream_is_named(name, message):
    stage = f"tests.testing.faulty:{name}"
    overrides = {"stages.decoder.uses": ["wan.decoder", stage]}
    with pytest.raises(StageCheckError, match=message):
        check_stage("demo", stage, overrides=overrides, size="32x32", num_frames=5, num_inference_steps=1)


@pytest.mark.parametrize(("name", "code"), [("InvertsInPlace", "input_changed"), ("DropsTwoChannels", "bad_output")])
def test_a_fault_after_a_decoder_whose_frames_are_not_dense_is_named(name, code):
    stages = [f"tests.testing.faulty:{one}" for one in ("ChannelsFirstInMemory", name)]
    with pytest.raises(StageCheckError) as caught:
        check_stage("synthetic", stages[1], overrides={"stages.decoder.uses": stages})
    assert caught.value.code == code


def test_a_check_that_could_show_nothing_is_refused():
    chained = {"stages.decoder.uses": ["synthetic.decoder", "video.interpolator"]}
    with pytest.raises(RequestError, match=r"enable_frame_interpolation: jobs skip video\.interpolator"):
        check_stage("synthetic", "video.interpolator", overrides=chained)
    with pytest.raises(StageCheckError, match="gave the same result"):
        check_stage("synthetic", "encoder", prompt="the same", second={"prompt": "the same"})


def test_the_stage_must_be_named_clearly():
    with pytest.raises(ConfigError, match="no stage 'denoser'; did you mean 'denoiser'"):
        check_stage("synthetic", "denoser")
    with pytest.raises(ConfigError, match=r"could mean synthetic\.decoder in the pool decoder, video\.interpolator in"):
        check_stage(
            "synthetic", "decoder", overrides={"stages.decoder.uses": ["synthetic.decoder", "video.interpolator"]}
        )


@pytest.mark.parametrize(
    ("expected", "found", "message"),
    [
        (torch.tensor([math.nan, 1]), torch.tensor([math.nan, 1]), None),
        (torch.empty(0, 3), torch.empty(0, 3), None),
        (torch.ones(2, 3).T, torch.ones(3, 2), None),
        (torch.tensor(0.0), torch.tensor(-0.0), "x differs in 1 of 1 values, by up to 0"),
        (torch.tensor([1, 2]).byte(), torch.tensor([4, 2]).byte(), "x differs in 1 of 2 values, by up to 3"),
        (torch.tensor([True]), torch.tensor([False]), "x differs in 1 of 1 values, by up to 1"),
        (torch.ones(2), torch.ones(2).half(), "x is torch.float16 of (2,), not torch.float32 of (2,)"),
        ({"a": [1, "b"]}, {"a": [1, "c"]}, "x.a[1] is 'c', not 'b'"),
        ({"a": 1}, {}, "x.a is missing"),
        (1, 1.0, "x is of type float, not int"),
    ],
)
def test_differences(expected, found, message):
    assert between(expected, found, "x") == message
