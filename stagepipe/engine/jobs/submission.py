"""Defines what a caller hands to the engine, and the digest by which a repeat of it is known."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from stagepipe.admission.arguments import read_like
from stagepipe.errors import RequestError
from stagepipe.protocol.inputs import INPUT_FIELDS, InputFacts
from stagepipe.protocol.jobs import JobOrigin
from stagepipe.protocol.request import GenerationRequest, ResolvedRequest
from stagepipe.protocol.tenants import DEFAULT_TENANT


@dataclass
class Submission:
    """Holds a request with what the API that received it has to add."""

    request: GenerationRequest
    warnings: Sequence[str] = ()
    wants_chunks: bool = False
    """Its caller wants chunks. A stored job always makes them, since a listener may come at any time."""
    remixed_from: str | None = None
    undecided: Mapping[str, object] = field(default_factory=dict)
    """The fields that may be arguments of a model that has not described itself yet."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """What the caller called its inputs, by the names that errors would otherwise give them."""
    origin: JobOrigin = field(default_factory=JobOrigin)
    input_facts: InputFacts = field(init=False, default_factory=dict)
    """The engine sets this when it has checked the inputs."""
    inputs: dict[str, bytes] = field(init=False)
    """The request's files are moved here. The engine empties it once they are on disk, so a waiting job holds none."""

    def __post_init__(self) -> None:
        self.inputs = self.request.inputs
        if self.inputs:
            self.request = replace(self.request, **dict.fromkeys(INPUT_FIELDS))

    @contextlib.contextmanager
    def in_callers_words(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if not error.param or (param := self.spellings.get(error.param, error.param)) == error.param:
                raise
            raise RequestError(param + str(error).removeprefix(error.param), param=param, code=error.code) from None

    def digest(self, earlier: ResolvedRequest | None = None) -> str:
        """Digests are stored, so this form must stay as it is for every request that was possible before.

        The request of an `earlier` job shows which of the undecided fields are arguments.
        """
        settings, inputs = self.request, dict(self.inputs)
        if earlier and (arguments := read_like(earlier.arguments, self.undecided)):
            settings = replace(settings, extra_params=arguments)
        if "extend" in inputs:
            inputs.pop("image", None)  # It was decoded from the clip, and another release may save it differently.
        first = [digest_of(inputs.pop("image", b"")), self.remixed_from]
        others = ([name, digest_of(data)] for name, data in inputs.items())
        return digest_of(msgspec.json.encode([settings, *first, *others]))

    def has_labels_of(self, earlier: JobOrigin) -> bool:
        """The digest leaves these out. A job with no request id is from a release that did not keep them."""
        ours, theirs = (
            msgspec.json.encode([origin.user, origin.metadata, origin.webhook_url], order="sorted")
            for origin in (self.origin, earlier)
        )
        return earlier.request_id is None or ours == theirs


def key_reused() -> RequestError:
    message = "this Idempotency-Key was first used with a different request; use a new key"
    return RequestError(message, param="Idempotency-Key", code="idempotency_key_reused")


def stored_key(key: bytes, tenant: str) -> str:
    """Each tenant has idempotency keys of its own. The default one's are stored as they were before tenants."""
    return digest_of(key) if tenant == DEFAULT_TENANT else f"{tenant}:{digest_of(key)}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
