"""Admission for models that take input files in several combinations."""

import pytest
from msgspec.structs import replace

from stagepipe.admission.resolver import minimal_request
from stagepipe.errors import RequestError
from stagepipe.protocol.inputs import MediaFacts
from stagepipe.protocol.request import GenerationRequest, Limits, Settings
from stagepipe.protocol.rules import InputMode, ModelRules
from tests.admission.test_admission import CLIP, admission

PLAIN = ModelRules(defaults=CLIP, side_multiple=8, frame_multiple=4, min_frames=5)
EDITOR = replace(
    PLAIN,
    modes=(
        InputMode(needs=("video",), defaults=Settings(strength=0.5, num_inference_steps=6), keeps_size=True),
        InputMode(may_have=("image",)),
    ),
)
PICTURE, VIDEO = MediaFacts(400, 100), MediaFacts(400, 100, 24, 12)


def resolve(admitting, inputs, **fields):
    return admitting.resolve(GenerationRequest(prompt="a cat", **fields), inputs)


def test_a_modes_defaults_lie_between_the_models_and_the_configs():
    assert resolve(admission(EDITOR), {"video": VIDEO})[0].num_inference_steps == 6
    configured = admission(EDITOR, Settings(strength=0.3, num_inference_steps=7))
    jobs = [resolve(configured, inputs)[0] for inputs in ({"video": VIDEO}, {})]
    assert [(job.strength, job.num_inference_steps) for job in jobs] == [(0.3, 7), (None, 7)]


def test_the_warm_up_has_the_first_modes_inputs_and_takes_all_its_steps():
    for job in (minimal_request(EDITOR), admission(EDITOR).heaviest_default_job):
        assert (job.input_kinds, job.strength, job.num_inference_steps) == (("video",), 1, 2)
    assert admission(EDITOR).default_job.input_kinds == ()


def test_a_large_long_clip_is_held_to_the_limits_with_warnings():
    limited = admission(EDITOR, limits=Limits(max_pixels=10_000, max_frames=20))
    job, warnings = resolve(limited, {"video": replace(VIDEO, fps=29.97, has_sound=True)})
    assert (job.width, job.height, job.num_frames, job.fps) == (200, 48, 17, 30)
    for warning, part in zip(warnings, ("became 200x48", "29.97", "first 17 of", "sound was dropped"), strict=True):
        assert part in warning


@pytest.mark.parametrize(("asked", "used"), [({"seconds": 1}, 13), ({"seconds": 2}, 21), ({"num_frames": 9}, 9)])
def test_a_length_never_rounds_past_the_clips(asked, used):
    assert resolve(admission(EDITOR), {"video": VIDEO}, **asked)[0].num_frames == used


def test_transparency_is_no_mask_for_a_model_that_takes_none():
    job, _ = resolve(admission(EDITOR), {"image": replace(PICTURE, is_transparent=True)}, modality="image")
    assert (job.input_kinds, job.width, job.height) == (("image",), 128, 32)


@pytest.mark.parametrize(
    ("rules", "inputs", "fields", "param"),
    [
        (PLAIN, {"video": VIDEO}, {}, "video"),
        (PLAIN, {"extend": VIDEO, "image": PICTURE}, {}, "extend"),
        (EDITOR, {"mask": PICTURE, "image": PICTURE}, {}, "mask"),
        (EDITOR, {"image": PICTURE, "image_2": PICTURE}, {}, "input_reference"),
        (EDITOR, {"video": replace(VIDEO, num_frames=4)}, {}, "video"),
        (EDITOR, {"extend": VIDEO, "image": PICTURE}, {"fps": 8}, "fps"),
    ],
)
def test_a_refusal_names_the_input(rules, inputs, fields, param):
    with pytest.raises(RequestError) as caught:
        resolve(admission(rules), inputs, **fields)
    assert caught.value.param == param


def test_a_stage_may_still_declare_a_strength_of_its_own():
    job, _ = resolve(admission(PLAIN, arguments={"strength": 2.0}), {}, extra_params={"strength": 3})
    assert (job.value_of("strength"), job.strength) == (3, None)
