"""What a stage declares about itself: its role, its own request fields, and the one that it is optional on."""

import pytest

from stagepipe import StartupError
from stagepipe.admission.resolver import Admission
from stagepipe.config.stage_catalog import BUILT_IN_STAGES
from stagepipe.protocol.request import Limits, Settings
from stagepipe.stages.registry import find_stage
from tests.admission.test_admission import ROBOT, pool
from tests.support.server import Server


def test_the_catalog_has_each_built_in_stages_own_role():
    assert {name: find_stage(name).role for name in BUILT_IN_STAGES} == {n: s.role for n, s in BUILT_IN_STAGES.items()}


def test_a_stages_own_fields_are_taken_checked_and_listed_and_one_skips_its_pool(tmp_path):
    model = "{name: model, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder]}"
    with Server(
        tmp_path, "synthetic", f"stages=[{model}, {{name: tint, uses: 'tests.support.stages:Tint'}}]"
    ) as server:
        assert server.get("/v1/models").json()["data"][0]["arguments"]["red"] == {"default": 255, "maximum": 255}
        plain = server.frames()
        for tinted in (server.frames(tint=True, red="7"), server.frames(extra_params={"tint": "yes", "red": 7})):
            assert (tinted[..., 0] == 7).all() and (tinted[..., 1:] == plain[..., 1:]).all()
        assert server.sync(tint=True, red=256).json()["error"]["param"] == "extra_params.red"
        assert server.finish(server.submit())["stage_durations"].keys() == {"model"}
        assert server.finish(server.submit(tint=True))["extra_params"] == {"tint": True, "red": 255}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"arguments": {"seed": 1}}, "declares the request field 'seed'"),
        ({"arguments": {"gain": 2.0}}, "declares the request field 'gain'"),
        ({"only_if": "tnit"}, "only_if names 'tnit'"),
        ({"only_if": "red", "arguments": {"red": 1}}, "only_if names 'red'"),
    ],
)
def test_a_field_that_cannot_work_stops_the_start(declared, message):
    with pytest.raises(StartupError, match=f"stage 'mine'.*{message}"):
        Admission({"denoiser": pool(ROBOT), "mine": pool(**declared)}, Settings(), Limits(), lambda loras: ())
