"""Checks a config whose workers may be on other hosts, and works out what each claims of a Ray cluster's GPUs."""

import math
from collections.abc import Container, Sequence

from stagepipe.config.keys import Config, StageConfig
from stagepipe.protocol.addresses import Address
from stagepipe.schema import FieldError

GPU = "GPU"
"""Ray's name for the resource."""
_PARTS_OF_A_GPU = 10_000
"""Ray counts no finer."""


def check(config: Config) -> Address | None:
    """Returns the address to listen on."""
    for index, stage in enumerate(config.stages):
        if stage.replicas == 0 and not config.spans_hosts:
            problem = (
                "0 leaves the pool to outside workers, which need a control port; pass --listen, or give 1 or more"
            )
            raise FieldError(("stages", index, "replicas"), problem)
        if stage.replicas == 0 and stage.autoscale and config.launcher == "local":
            raise FieldError(("stages", index, "autoscale"), "cannot scale a pool that is left to outside workers")
        if stage.resources and config.launcher != "ray":
            raise FieldError(("stages", index, "resources"), "is for `launcher: ray`")
        if GPU in stage.resources and (refusal := _why_not_claim(stage)):
            raise FieldError(("stages", index, "resources", GPU), refusal)
        is_elsewhere = stage.replicas == 0 or config.launcher == "ray"
        if is_elsewhere and stage.devices not in ("auto", "cpu"):
            problem = "must be auto or cpu: workers that may be on other hosts know their own devices"
            raise FieldError(("stages", index, "devices"), problem)
    try:
        return Address.parse(config.cluster.listen) if config.cluster.listen else None
    except ValueError as error:
        raise FieldError(("cluster", "listen"), str(error)) from None


def gpu_claims(stages: Sequence[StageConfig], denoisers: Container[str], gpus: int) -> dict[str, float]:
    """By pool: the GPUs that a replica claims in a cluster that has this many.

    Replicas share cards only if there are too few, and the denoisers are the last to share.
    """
    claims = {stage.name: stage.resources.get(GPU, 0.0) for stage in stages}
    automatic = [stage for stage in stages if gpus and not (stage.is_cpu_only or GPU in stage.resources)]
    free = max(gpus - math.ceil(sum(claims[stage.name] * _replicas(stage) for stage in stages)), 1)
    main = sum(_replicas(stage) * stage.parallel.ranks for stage in automatic if stage.name in denoisers)
    light = max(sum(_replicas(stage) for stage in automatic if stage.name not in denoisers), 1)
    if main < free or any(stage.parallel.ranks > 1 for stage in automatic):  # Ray gives several cards only whole.
        main_share, light_share = 1.0, 1 / math.ceil(light / max(free - main, 1))
    else:
        # Ray fills one card before the next. So a share leaves no room for one more denoiser than a card must take,
        # and what it does leave holds all the others, in whatever order they come.
        per_card = math.ceil(main / free)
        main_share = 1 / (per_card + 0.5)
        light_share = (1 - per_card * main_share) / light
    for stage in automatic:
        share = main_share * stage.parallel.ranks if stage.name in denoisers else light_share
        claims[stage.name] = max(math.floor(share * _PARTS_OF_A_GPU), 1) / _PARTS_OF_A_GPU
    return claims


def _replicas(stage: StageConfig) -> int:
    return 1 if stage.replicas is None else stage.replicas


def _why_not_claim(stage: StageConfig) -> str | None:
    claim, ranks = stage.resources[GPU], stage.parallel.ranks
    if stage.is_cpu_only:
        return "cannot be claimed by a stage with `devices: cpu`"
    if ranks > 1 and claim != ranks:
        return f"must be {ranks}, one for each rank, got {claim:g}"
    if ranks == 1 and not 1 / _PARTS_OF_A_GPU <= claim <= 1:
        return f"must be from 0.0001 to 1 for a stage without `parallel`, got {claim:g}"
    return None
