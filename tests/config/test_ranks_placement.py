"""A replica with several ranks takes that many cards in a row."""

import pytest

from stagepipe import ConfigError
from stagepipe.engine.replicas.autoscaling import AutoscalingLoop
from tests.config.test_devices import machine, placement  # noqa: F401
from tests.engine import test_scaling

TWO = {"denoiser_parallel": {"guidance": 2}}
FOUR = {"denoiser_parallel": {"guidance": 2, "ulysses": 2}}


@pytest.mark.parametrize(
    ("cards", "settings", "expected"),
    [
        (0, TWO, ["cpu", "cpu", "cpu"]),
        (2, TWO, ["0", "0", "1"]),
        (3, TWO, ["2", "0", "2"]),
        (6, TWO | {"denoiser_replicas": 2}, ["4", "0,2", "5"]),
        (5, FOUR, ["4", "0", "4"]),
        (4, TWO | {"encoder_devices": "cuda:1"}, ["1", "2", "0"]),
        (4, TWO | {"denoiser_devices": "cuda:1"}, ["0", "1", "3"]),
    ],
)
def test_other_pools_keep_off_the_cards_of_every_rank(machine, cards, settings, expected):  # noqa: F811
    machine(cards)
    assert placement(**settings) == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (FOUR, "takes 4 cards in a row.*there is no cuda:3"),
        (TWO | {"denoiser_devices": "cuda:2"}, "there is no cuda:3"),
        (TWO | {"denoiser_devices": ["cuda:0", "cuda:1"], "denoiser_replicas": 2}, "would share cuda:1"),
        ({"denoiser_parallel": {"guidance": 3}}, r"parallel\.guidance"),
    ],
)
def test_ranks_that_do_not_fit_are_refused(machine, settings, cause):  # noqa: F811
    machine(3)
    with pytest.raises(ConfigError, match=cause):
        placement(**settings)


class TestOnFiveCards:
    launch = test_scaling.TestPlacementOnGpus.launch
    cards = staticmethod(test_scaling.TestPlacementOnGpus.cards)
    SETTINGS = (("stages.denoiser.parallel.ulysses", 2), ("stages.encoder.devices", "cpu"))

    async def test_a_cordon_on_a_followers_card_moves_the_whole_replica(self, launch):
        engine = await launch(**dict(self.SETTINGS))
        assert await self.cards(engine) == ["cuda:0"]
        await engine.cordon("cuda:1")
        await engine.drain_worker("denoiser-0", cordon=False)
        assert await self.cards(engine) == ["cuda:3"]

    async def test_the_autoscaler_adds_only_replicas_that_have_all_their_cards(self, launch):
        engine = await launch(**dict(self.SETTINGS), **{"stages.denoiser.autoscale": {"max": 5}})
        autoscaling = AutoscalingLoop(engine.plan, engine._manager, engine._scheduler, engine._scaling)
        denoiser = engine._scheduler.pools[1]
        denoiser.jobs_ahead, denoiser.backlog_s = 100, 1000.0
        for _ in range(10):
            await autoscaling.decide()
        assert await self.cards(engine) == ["cuda:0", "cuda:3"]
