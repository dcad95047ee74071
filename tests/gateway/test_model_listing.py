"""What /v1/models says that a model makes and takes."""

from types import SimpleNamespace

import msgspec

from stagepipe.admission.resolver import Admission
from stagepipe.config.plan import load_plan
from stagepipe.gateway.routes.service import Model, model_of
from stagepipe.protocol.request import Limits, Settings
from tests.admission.test_admission import ROBOT, SOUND, admission, pool


def listing(admitting):
    model = admitting and SimpleNamespace(weights="", admission=admitting)
    engine = SimpleNamespace(plan=load_plan("synthetic"), created_at=0, model=model)
    return msgspec.json.decode(msgspec.json.encode(model_of(engine)))


def test_sound_is_listed_with_the_lower_of_the_two_limits():
    listed = listing(admission(SOUND))
    assert (listed["modalities"], listed["max_audio_length"], listed["makes_sound"]) == (["audio"], 30, False)
    assert listing(admission(SOUND, limits=Limits(max_audio_length=10)))["max_audio_length"] == 10


def test_arguments_a_sound_track_and_text_are_listed():
    pools = {
        "rewriter": pool(only_if="enhance_prompt", offers={"enhance_prompt": ()}),
        "denoiser": pool(msgspec.structs.replace(ROBOT, makes_sound=True)),
    }
    listed = listing(Admission(pools, Settings(), Limits(), lambda loras: ()))
    assert listed["modalities"] == ["video", "image", "text"]
    assert (listed["makes_sound"], listed["max_audio_length"]) == (True, None)
    assert listed["arguments"] == {
        "tiled": {"default": False},
        "gain": {"default": 0.5},
        "domain": {"default": "arm", "choices": ["arm", "car"]},
        "chunk": {"default": 16, "minimum": 1, "maximum": 64},
    }
    assert "Argument" in msgspec.json.schema(Model)["$defs"]


def test_a_model_that_is_still_starting_lists_nothing():
    assert (listing(None)["modalities"], listing(None)["arguments"]) == ([], {})
