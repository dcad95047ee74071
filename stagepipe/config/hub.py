"""Downloads from the Hugging Face hub, and says plainly why when it cannot."""

import glob
from collections.abc import Sequence
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors as hub_errors

from stagepipe.errors import StartupError

_ANSWER_TIMEOUT_S = 5
_NEVER_LOADED = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.onnx", "*.msgpack", "*.fp16.*", "*.fp16-*"]
_HUB_ERRORS = (OSError, ValueError, httpx2.HTTPError)


class ModelUnavailableError(StartupError):
    code = "model_unavailable"

    def __init__(self, model: str, cause: str) -> None:
        super().__init__(f"cannot fetch the model '{model}': {cause}. To try without a download, add --model demo")


def hub_file(name: str) -> Path:
    """The cached copy of `OWNER/REPO/FILE`, downloaded if need be."""
    owner, repository, file = name.split("/", 2)
    path = HubRepository(f"{owner}/{repository}", None).download([glob.escape(file)]) / file
    if not path.is_file():
        raise StartupError(f"{owner}/{repository} has no file {file}")
    return path


class HubRepository:
    """Every download after the first is pinned to the commit that the first one found."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._revision = revision
        self._refusal: str | None = None
        try:
            # The library's own look-up has no time limit, and would hang where packets are dropped.
            huggingface_hub.model_info(repository, revision=revision, timeout=_ANSWER_TIMEOUT_S)
        except _HUB_ERRORS as error:
            self._refusal = self._explain(error)

    def download(self, patterns: Sequence[str]) -> Path:
        """The snapshot's folder. If the hub gave no answer, the cache alone must hold the files."""
        try:
            folder = huggingface_hub.snapshot_download(
                self._repository,
                revision=self._revision,
                allow_patterns=list(patterns),
                ignore_patterns=_NEVER_LOADED,
                local_files_only=self._refusal is not None,
            )
        except _HUB_ERRORS as error:
            raise ModelUnavailableError(self._repository, self._refusal or self._explain(error)) from None
        self._revision = Path(folder).name
        return Path(folder)

    def _explain(self, error: Exception) -> str:
        match error:
            case hub_errors.OfflineModeIsEnabled():
                return "HF_HUB_OFFLINE is set and the cache lacks its files; run `stagepipe pull` while online"
            case hub_errors.HFValidationError():
                return "it is neither a folder nor a valid hub id"
            case hub_errors.RevisionNotFoundError():
                return f"it has no revision '{self._revision}'"
            case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
                return (
                    f"it is no folder here, and the hub answered {error.response.status_code}; "
                    "check the id, and set HF_TOKEN if the model is private or gated"
                )
            case httpx2.TransportError():
                return f"the hub cannot be reached ({type(error).__name__}: {error}) and the cache lacks its files"
        return str(error).strip().split("\n")[0] or type(error).__name__
