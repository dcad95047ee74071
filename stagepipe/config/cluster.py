"""The checks on a config whose workers may be on other hosts."""

from stagepipe.config.keys import Config
from stagepipe.protocol.addresses import Address
from stagepipe.schema import FieldError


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
        is_elsewhere = stage.replicas == 0 or config.launcher == "ray"
        if is_elsewhere and stage.devices not in ("auto", "cpu"):
            problem = "must be auto or cpu: workers that may be on other hosts know their own devices"
            raise FieldError(("stages", index, "devices"), problem)
    try:
        return Address.parse(config.cluster.listen) if config.cluster.listen else None
    except ValueError as error:
        raise FieldError(("cluster", "listen"), str(error)) from None
