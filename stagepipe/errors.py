"""Defines every error that stagepipe raises on purpose."""


class StagepipeError(Exception):
    """Every error of stagepipe's derives from this one. `code` is a stable, machine-readable name for the cause."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class ConfigError(StagepipeError):
    """The stage config is wrong. The message names the file, line and key."""

    code = "invalid_config"


class StartupError(StagepipeError):
    """The pipeline could not start: weights, devices, the port or the state folder."""

    code = "startup_failed"


class RequestError(StagepipeError):
    """A request was refused before it was queued. `param` names the field."""

    code = "invalid_value"

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.param = param


class NotAllowedError(RequestError):
    """The request asks for what its tenant may not have."""

    code = "not_allowed"


class UnavailableError(StagepipeError):
    """The request is fine, but cannot be taken now."""

    code = "not_ready"

    def __init__(self, message: str, *, code: str | None = None, retry_after_s: int = 5) -> None:
        super().__init__(message, code=code)
        self.retry_after_s = retry_after_s


class QueueFullError(UnavailableError):
    """`limits.max_queued_jobs` jobs are already waiting."""

    code = "queue_full"


class JobError(StagepipeError):
    """An accepted job ended without a result. `stage` names the pool and `param` the field, where one is to blame."""

    code = "stage_error"

    def __init__(
        self, message: str, *, code: str | None = None, stage: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.stage = stage
        self.param = param


class PayloadError(StagepipeError):
    """A payload does not match its type, or does not fit its edge."""

    code = "invalid_payload"


class StorageError(StagepipeError):
    """A worker cannot write to the state folder, through no fault of the job."""

    code = "storage"
