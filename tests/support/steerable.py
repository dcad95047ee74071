"""A steerable twin of any built-in stage: `tests.support.steerable:flux__denoiser` is that of `flux.denoiser`."""

import os

from stagepipe.stages.registry import find_stage
from tests.support.stages import _folder, _steerable


def __getattr__(name):
    family, _, role = name.partition("__")
    if not (family and role):
        raise AttributeError(name)

    class Twin(_steerable(find_stage(f"{family}.{role}"), role)):
        def load(self):
            (_folder() / f"pid.{role}").write_text(str(os.getpid()))
            super().load()

    return Twin
