"""Admission for models that make only images, only sound, or take arguments of their own."""

import msgspec
import pytest

from stagepipe.admission.resolver import Admission, minimal_request
from stagepipe.errors import RequestError, StartupError
from stagepipe.protocol.request import GenerationRequest, Limits, Settings
from stagepipe.protocol.rules import Argument, ModelRules, PoolFacts, SizeRule
from stagepipe.scheduler.costs import Shape

CLIP = Settings(size="64x64", num_frames=9, fps=8, num_inference_steps=4)
SOUND = ModelRules(
    defaults=Settings(audio_length=5, num_inference_steps=8), tasks=("text-to-audio",), max_audio_length=30
)
ROBOT = ModelRules(
    defaults=CLIP,
    arguments={
        "tiled": False,
        "gain": 0.5,
        "domain": Argument("arm", choices=("arm", "car")),
        "chunk": Argument(16, minimum=1, maximum=64),
    },
)


def pictures(guided_above=1.0, **defaults):
    settings = Settings(size="64x64", num_inference_steps=4, **defaults)
    return ModelRules(defaults=settings, tasks=("text-to-image",), guided_above=guided_above)


def pool(rules=None, **facts):
    plain = {"output_size": SizeRule(), "slot_bytes": 1000, "streams": False, "can_checkpoint": False, "cache": None}
    plain |= {"only_if": None, "offers": {}, "time_share": 1, "weights": (), "commit": None}
    sent = msgspec.msgpack.encode(PoolFacts(rules=rules, **plain | facts))
    return msgspec.msgpack.decode(sent, type=PoolFacts)


def admission(rules, defaults=None, limits=None, **facts):
    pools = {"denoiser": pool(rules, **facts), "decoder": pool()}
    return Admission(pools, defaults or Settings(), limits or Limits(), lambda loras: ())


def resolve(admitting, **fields):
    return admitting.resolve(GenerationRequest(prompt="a cat", **fields))


def refusal(admitting, **fields):
    with pytest.raises(RequestError) as caught:
        resolve(admitting, **fields)
    return caught.value


def test_an_image_model_needs_no_length_and_makes_a_png_by_default():
    admitting = admission(rules := pictures())
    for job in (resolve(admitting)[0], minimal_request(rules)):
        assert (job.modality, job.output_format, job.num_frames) == ("image", "png", 1)
    assert resolve(admitting, output_format="npy")[0].modality == "image"
    assert admitting.defaults == {"width": 64, "height": 64, "num_inference_steps": 4}


def test_a_sound_model_needs_no_size_and_costs_by_its_length():
    admitting = admission(SOUND)
    job, warnings = resolve(admitting)
    assert (job.modality, job.output_format, job.audio_length, warnings) == ("audio", "wav", 5, [])
    assert Shape.of(resolve(admitting, audio_length=10)[0]).size == 2 * Shape.of(job).size > 0
    assert (minimal_request(SOUND).modality, minimal_request(SOUND).audio_length) == ("audio", 1)
    assert admitting.defaults == {"audio_length": 5, "num_inference_steps": 8}
    assert refusal(admitting, size="64x64").param == "size"
    assert refusal(admission(ROBOT), audio_length=3).param == "audio_length"


def test_sound_is_held_to_the_models_limit_the_configs_and_the_edges():
    assert resolve(admission(SOUND), audio_length=30)[0].audio_length == 30
    assert "the limit is 30" in str(refusal(admission(SOUND), audio_length=30.5))
    assert "the limit is 10" in str(refusal(admission(SOUND, limits=Limits(max_audio_length=10)), audio_length=11))
    error = refusal(admission(SOUND, output_size=SizeRule(per_second=100)), audio_length=11)
    assert (error.param, error.code) == ("audio_length", "payload_too_large")


def test_a_videos_sound_grows_with_its_duration():
    admitting = admission(ROBOT, output_size=(size := SizeRule(per_second=200)))
    assert size.bytes_of(resolve(admitting, fps=3)[0]) == 600
    assert refusal(admitting, fps=1).code == "payload_too_large"
    assert size.largest(Limits(max_audio_length=1)) == 200 * Limits().max_frames


@pytest.mark.parametrize(
    ("rules", "fields", "made"),
    [
        (pictures(), {"modality": "video"}, "image (png, jpeg, webp, npy)"),
        (pictures(), {"output_format": "mp4"}, "image (png, jpeg, webp, npy)"),
        (SOUND, {"modality": "image"}, "audio (wav, flac, mp3, opus, pcm, npy)"),
        (ROBOT, {"output_format": "wav"}, "video (mp4, npy), image (png, jpeg, webp, npy)"),
    ],
)
def test_an_output_that_cannot_be_made_is_refused_with_those_that_can(rules, fields, made):
    assert str(refusal(admission(rules), **fields)).endswith(f"it makes {made}")


@pytest.mark.parametrize(
    ("fields", "used", "warning"),
    [
        ({"guidance_scale": 3}, 3, "guidance_scale was used as true_cfg_scale"),
        ({"guidance_scale": 7.5, "true_cfg_scale": 2}, 2, "guidance_scale was ignored"),
        ({"guidance_scale": 1}, 4, "guidance_scale was ignored"),
    ],
)
def test_guidance_scale_stands_for_true_cfg_scale_in_a_model_that_has_only_that(fields, used, warning):
    job, (said,) = resolve(admission(pictures(true_cfg_scale=4)), **fields)
    assert (job.true_cfg_scale, job.guidance_scale) == (used, None) and said.startswith(warning)


@pytest.mark.parametrize("name", ["true_cfg_scale", "guidance_scale_2", "boundary_ratio"])
def test_guidance_that_a_model_lacks_is_ignored_with_a_warning(name):
    admitting = admission(pictures(guidance_scale=0.5))
    job, warnings = resolve(admitting, seed=1, **{name: 0.5})
    assert job == resolve(admitting, seed=1)[0]
    assert warnings == [f"{name} was ignored because this model has no use for it"]


def test_a_model_that_has_both_scales_keeps_them_apart():
    job, warnings = resolve(admission(pictures(None, guidance_scale=3.5, true_cfg_scale=1)), guidance_scale=2)
    assert (job.guidance_scale, job.true_cfg_scale, warnings) == (2, 1, [])


def test_what_turns_the_negative_prompt_on_is_the_models_choice():
    true_cfg = admission(pictures(true_cfg_scale=4, negative_prompt=" "))
    assert resolve(true_cfg, negative_prompt="dog")[0].is_guided
    job, warnings = resolve(true_cfg, negative_prompt="dog", true_cfg_scale=1)
    assert (job.is_guided, warnings) == (False, ["negative_prompt was ignored because true_cfg_scale is not above 1"])

    embedded = admission(pictures(guided_above=None, guidance_scale=3.5))
    assert Shape.of(resolve(embedded)[0]).passes == 4
    assert resolve(admission(pictures(guided_above=0, guidance_scale=0.5)))[0].is_guided


def test_arguments_are_layered_and_read_by_their_types():
    admitting = admission(ROBOT, Settings(extra_params={"domain": "car", "chunk": "4"}))
    job, _ = resolve(admitting, extra_params={"tiled": "true", "chunk": 64, "gain": 2})
    assert job.arguments == {"tiled": True, "gain": 2.0, "domain": "car", "chunk": 64}
    assert admitting.defaults["extra_params"] == {"tiled": False, "gain": 0.5, "domain": "car", "chunk": 4}
    assert admitting.resolve(msgspec.convert(job.asked_again(), GenerationRequest))[0] == job
    with pytest.raises(StartupError, match="did you mean 'chunk'"):
        admission(ROBOT, Settings(extra_params={"chunks": 1}))


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"chunk": 65}, "extra_params.chunk: expected an integer that is at least 1 and at most 64, got 65"),
        ({"chunk": 1.5}, "expected an integer"),
        ({"gain": "nan"}, "expected a finite number"),
        ({"tiled": []}, "expected true or false"),
        ({"domain": "boat"}, "there is: arm, car"),
        ({"domain": "x" * 1001}, "up to 1000 characters"),
        ({"domian": "car"}, "did you mean 'domain'"),
    ],
)
def test_a_bad_argument_is_named(given, problem):
    assert problem in str(refusal(admission(ROBOT), extra_params=given))


def test_a_rewriter_is_visited_only_when_asked_and_text_ends_there():
    rewriter = pool(only_if="enhance_prompt", offers={"enhance_prompt": ()})
    pools = {"rewriter": rewriter, "denoiser": pool(SOUND), "decoder": pool()}
    admitting = Admission(pools, Settings(), Limits(), lambda loras: ())
    asked = [{}, {"enhance_prompt": True}, {"modality": "text"}]
    skipped = [admitting.skipped_pools(resolve(admitting, **fields)[0]) for fields in asked]
    assert skipped == [{"rewriter"}, set(), {"denoiser", "decoder"}]
    assert resolve(admitting, max_tokens=5)[1] == ["max_tokens was ignored because enhance_prompt is not set"]
    assert refusal(admitting, modality="text", image=b"png").param == "image"
    assert "no rewriter stage" in str(refusal(admission(SOUND), enhance_prompt=True))


def test_a_model_may_be_guided_below_1_too():
    rules = msgspec.structs.replace(pictures(guidance_scale=6, negative_prompt=""), guided_below=1)
    jobs = [resolve(admission(rules), guidance_scale=scale, negative_prompt="dog") for scale in (0, 0.5, 1, 2)]
    assert [(job.is_guided, len(warnings)) for job, warnings in jobs] == [(True, 0), (True, 0), (False, 1), (True, 0)]


def test_a_clip_below_the_models_minimum_is_refused_after_rounding():
    admitting = admission(ModelRules(defaults=CLIP, frame_multiple=4, min_frames=5))
    for fields in ({"num_frames": 1}, {"num_frames": 3}, {"seconds": 0.1}):
        error = refusal(admitting, **fields)
        assert (error.param, "5 or more frames" in str(error)) == (*fields, True)
    assert resolve(admitting, num_frames=4)[0].num_frames == 5
    assert resolve(admitting, modality="image")[0].num_frames == 1
