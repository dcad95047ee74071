"""Holds a request to what its tenant is allowed."""

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from stagepipe.config.tenants import ARGUMENT_PREFIX, FIELD_GROUPS
from stagepipe.engine.jobs.submission import Submission
from stagepipe.errors import NotAllowedError
from stagepipe.protocol.request import ResolvedRequest
from stagepipe.protocol.tenants import Tenant


def within_terms(
    tenant: Tenant, submission: Submission, job: ResolvedRequest, default_job: ResolvedRequest
) -> ResolvedRequest:
    """Returns the job, at a priority that its tenant may have."""
    if tenant.deny:
        denied = {*tenant.deny, *(name for group in FIELD_GROUPS if {*group} & {*tenant.deny} for name in group)}
        for name in sorted(denied & _fields_set(submission, default_job)):
            raise NotAllowedError(f"{name}: your tenant may not set this field; leave it out", param=name)
    if tenant.min_priority is None or job.priority >= tenant.min_priority:
        return job
    if submission.request.priority is not None and not submission.remixed_from:
        message = f"priority: your tenant may not go below {tenant.min_priority}, got {job.priority}"
        raise NotAllowedError(message, param="priority")
    return replace(job, priority=tenant.min_priority)


def _fields_set(submission: Submission, default_job: ResolvedRequest) -> set[str]:
    """A field that is false or empty asks for nothing. A remix sets every field, so only its unusual ones count."""
    fields = _with_arguments(to_builtins(submission.request))
    if submission.remixed_from:
        usual = _with_arguments(to_builtins(default_job.asked_again())) | {"seed": fields.get("seed")}
        fields = {name: value for name, value in fields.items() if value != usual.get(name)}
    fields |= asdict(submission.origin) | dict.fromkeys(submission.inputs, True)
    return {name for name, value in fields.items() if value is not False and value not in (None, [], (), {})}


def _with_arguments(fields: dict[str, object]) -> dict[str, object]:
    arguments = fields.get("extra_params")
    named = arguments.items() if isinstance(arguments, dict) else ()
    return fields | {ARGUMENT_PREFIX + name: value for name, value in named}
