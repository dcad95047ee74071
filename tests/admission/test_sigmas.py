"""How `sigmas` is checked, and how it ranks against steps and shift."""

import msgspec
import pytest
from msgspec.structs import replace

from stagepipe.admission.resolver import minimal_request, parse_fields
from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import GenerationRequest, Limits, Settings
from tests.admission.test_adapter_settings import RULES
from tests.admission.test_admission import SOUND, admission, refusal, resolve

THREE = (1.0, 0.8, 0.3)


def schedule(admitting, **fields):
    job, warnings = resolve(admitting, **fields)
    assert admitting.resolve(msgspec.convert(job.asked_again(), GenerationRequest)) == (job, [])
    return job.sigmas, job.num_inference_steps, job.flow_shift, *warnings


def test_sigmas_set_the_steps_and_beat_the_rest_of_their_own_layer():
    admitting = admission(RULES, Settings(num_inference_steps=9))
    for fields in ({"sigmas": THREE}, {"sigmas": THREE, "num_inference_steps": 3}):
        assert schedule(admitting, **fields) == (THREE, 3, None)
    assert schedule(admitting, sigmas=(*THREE, 0)) == (THREE, 3, None)
    assert schedule(admitting, sigmas=THREE, num_inference_steps=7, flow_shift=5) == (
        *(THREE, 3, None),
        "num_inference_steps was ignored because sigmas was given",
        "flow_shift was ignored because sigmas are used as given",
    )


def test_default_sigmas_give_way_to_another_step_count_or_to_a_shift():
    admitting = admission(RULES, Settings(sigmas=list(THREE)))
    assert schedule(admitting) == schedule(admitting, num_inference_steps=3) == (THREE, 3, None)
    assert schedule(admitting, num_inference_steps=5) == (None, 5, 3)
    assert schedule(admitting, flow_shift=8) == (None, 3, 8)
    assert [admitting.defaults.get(name) for name in ("sigmas", "num_inference_steps", "flow_shift")] == [
        THREE,
        3,
        None,
    ]
    warm_up = minimal_request(replace(RULES, defaults=replace(RULES.defaults, sigmas=list(THREE))))
    assert (warm_up.sigmas, warm_up.num_inference_steps) == (None, 2)


@pytest.mark.parametrize(
    "sigmas",
    [[], [0], [1, 0, 0], [0.5, 0.9], [1, 1], [1, 1e-50], [1000, 500], [-0.1], [float("nan")], ["high"], 0.5, [[1]]],
)
def test_bad_sigmas_are_refused(sigmas):
    with pytest.raises(RequestError, match=r"^sigmas"):
        admission(RULES).resolve(parse_fields(GenerationRequest, {"prompt": "a cat", "sigmas": sigmas}))


def test_sigmas_are_held_to_the_limit_and_to_the_model():
    assert refusal(admission(RULES, limits=Limits(max_steps=2)), sigmas=THREE).param == "sigmas"
    assert refusal(admission(replace(RULES, fixed_steps=4)), sigmas=THREE).param == "sigmas"
    error = refusal(admission(SOUND), sigmas=THREE)
    assert (error.param, error.code) == ("sigmas", "unsupported_parameter")
    with pytest.raises(StartupError, match="sigmas"):
        admission(SOUND, Settings(sigmas=list(THREE)))
