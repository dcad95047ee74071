import pytest

from stagepipe.scheduler.costs import CostModel, Curve, Shape
from stagepipe.scheduler.state import BusyMeter


@pytest.mark.parametrize("power", [0, 1, 1.6])
def test_two_measured_sizes_give_the_slope(power):
    curve = Curve()
    for size in (100, 400):
        curve.add(size, 0.01 * size**power)
    assert [curve.at(size) for size in (50, 200, 900)] == pytest.approx([0.01 * size**power for size in (50, 200, 900)])


def test_one_size_or_two_close_ones_give_a_proportion():
    curve = Curve()
    curve.add(100, 1.0)
    curve.add(101, 2.0)
    assert curve.at(50) == pytest.approx(0.5)


def test_a_curve_follows_a_change_and_says_when_it_matters():
    curve = Curve()
    assert [curve.add(1, seconds) for seconds in (1.0, 1.01, 0.99)] == [True, False, False]
    assert 0 < sum(curve.add(1, 2.0) for _ in range(100)) < 10
    assert curve.at(1) == pytest.approx(2.0, rel=0.01)


def test_a_curve_is_bounded():
    curve = Curve()
    for size in range(1, 1000):
        curve.add(size, size)
    assert len(curve.points) == 64 and curve.at(5) == pytest.approx(5)


def test_an_unmeasured_model_orders_by_size_and_a_chain_adds_both_parts():
    model = CostModel()
    assert model.seconds(Shape(10, 4)) < model.seconds(Shape(10, 5)) < model.seconds(Shape(20, 5)) < 1e-6
    model.once.add(10, 3.0)
    model.per_pass.add(10, 0.5)
    assert model.seconds(Shape(10, 4)) == 5.0


def test_the_busy_meter_needs_no_event_to_stay_true():
    meter = BusyMeter()
    meter.update(1, out_of=2, now=100)
    assert (meter.seconds(200), meter.share(200)) == pytest.approx((100, 0.5), abs=1e-3)
    meter.update(-1, out_of=2, now=200)
    assert (meter.seconds(300), meter.share(300)) == pytest.approx((100, 0), abs=1e-3)
