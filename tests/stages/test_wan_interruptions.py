import pytest

from tests.support.families import check_family
from tests.support.stock import SMALL, Stock


@pytest.mark.slow
def test_wan_is_cancelled_preempted_and_resumed_with_stocks_bytes(tmp_path, wan21):
    overrides = {"defaults.output_format": "npy"}
    check_family(tmp_path, "wan_t2v", wan21, Stock(wan21).frames, SMALL, overrides=overrides)
