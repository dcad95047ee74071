"""What each replica claims of a Ray cluster's GPUs."""

import pytest

from stagepipe import ConfigError
from stagepipe.config.cluster import gpu_claims
from stagepipe.config.plan import load_plan


def claims(gpus, preset="wan_t2v", **settings):
    overrides = {f"stages.{key.replace('_', '.')}": value for key, value in settings.items()}
    plan = load_plan(preset, overrides={"launcher": "ray"} | overrides)
    return list(gpu_claims(plan.config.stages, plan.denoisers, gpus).values())


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, [0, 0, 0]),
        (1, {}, [0.1666, 0.6666, 0.1666]),
        (2, {}, [0.5, 1, 0.5]),
        (3, {}, [1, 1, 1]),
        (2, {"denoiser_replicas": 2}, [0.1666, 0.6666, 0.1666]),
        (2, {"encoder_devices": "cpu"}, [0, 1, 1]),
        (0, {"denoiser_resources": {"GPU": 1}}, [0, 1, 0]),
        (2, {"denoiser_resources": {"GPU": 1}}, [0.5, 1, 0.5]),
        (5, {"preset": "wan22_t2v_parallel"}, [0.5, 4, 0.5]),
    ],
)
def test_cards_are_shared_only_where_there_are_too_few(gpus, settings, expected):
    assert claims(gpus, **settings) == expected


@pytest.mark.parametrize("gpus", [1, 2, 3])
@pytest.mark.parametrize("denoisers", [3, 4, 7])
def test_every_replica_finds_room_and_no_card_takes_more_denoisers_than_it_must(gpus, denoisers):
    encoder, denoiser, decoder = claims(gpus, denoiser_replicas=denoisers)
    most = -(-denoisers // gpus)
    assert most * denoiser + encoder + decoder <= 1 < (most + 1) * denoiser


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"denoiser_resources": {"GPU": 2}}, "from 0.0001 to 1"),
        ({"denoiser_resources": {"GPU": 0.5}, "denoiser_parallel_guidance": 2}, "must be 2, one for each rank"),
        ({"denoiser_resources": {"GPU": 1}, "denoiser_devices": "cpu"}, "devices: cpu"),
    ],
)
def test_a_claim_that_cannot_work_is_refused(settings, problem):
    with pytest.raises(ConfigError, match=rf"denoiser\.resources\.GPU: .*{problem}"):
        claims(1, **settings)
