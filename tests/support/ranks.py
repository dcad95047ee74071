"""A denoiser whose ranks can be made to fail inside a pass, and that tells what its followers hold."""

import weakref
from functools import partial

from tests.support import stages


class Denoiser(stages.WanDenoiser):
    """`fault.rankN.block.B` acts in that block. A `held.*` file stands for a prompt that a follower holds."""

    def load(self):
        ranks = self.context.ranks
        stages._act(stages._folder() / f"fault.rank{ranks.rank}.load.0")
        super().load()
        for expert in self._experts.values():
            for number, block in enumerate(expert.model.blocks):
                fault = stages._folder() / f"fault.rank{ranks.rank}.block.{number}"
                block.ffn.net[2].register_forward_pre_hook(partial(_act, fault))
        for name, function in ranks.functions.items():
            if name.endswith(".text"):
                ranks.functions[name] = lambda values, function=function: _marked(function(values), ranks.rank)


def _act(fault, module, inputs):
    if stages._read(fault) == "hold":
        fault.with_name("fault.reached").touch()
    stages._act(fault)


def _marked(text, rank):
    mark = stages._folder() / f"held.{rank}.{id(text)}"
    mark.touch()
    weakref.finalize(text, mark.unlink)
    return text
