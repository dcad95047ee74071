"""A bound on rounding that holds for any card, since stock Diffusers on the same card sets it."""

import numpy as np


def assert_rounds_no_worse(ours, rounded, exact, case):
    """Each takes a request's fields. `exact` is stock in float32 on the CPU, and `rounded` stock in bfloat16."""
    expected = exact(**case).astype(int)

    def error_of(frames):
        assert frames.shape == expected.shape
        return np.abs(frames - expected).mean()

    allowed = 2 * error_of(rounded(**case)) + 0.25  # In levels of 255. One sample of rounding may be twice another.
    assert error_of(exact(**case | {"prompt": "a blue square moving up"})) > allowed, "the prompt must matter more"
    assert error_of(ours(**case)) <= allowed
