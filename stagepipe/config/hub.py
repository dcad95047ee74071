"""Downloads from the Hugging Face hub, and says plainly why when it cannot."""

import glob
import hashlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # Its __all__ is computed.
    build_hf_headers,
    filter_repo_objects,
    hf_raise_for_status,
    http_backoff,
    httpx,
    validate_repo_id,
)

from stagepipe.errors import StartupError

_ANSWER_TIMEOUT_S = 5
_RETRIES = 2
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
_NEVER_LOADED = (*_PICKLES, "*.onnx", "*.msgpack", "*.fp16.*", "*.fp16-*", "*.md")
_HUB_ERRORS = (OSError, ValueError, httpx.HTTPError)
# A host with no network is refused at once, and should go on to its cache without waiting.
_PASSING_ERRORS = (httpx.TimeoutException, httpx.ReadError, httpx.RemoteProtocolError)


class FetchError(StartupError):
    """A model cannot be fetched. Raised as it is, it means that the id, the revision or the token is wrong."""

    code = "model_unavailable"

    def __init__(self, model: str, cause: str) -> None:
        self.reason = f"cannot fetch the model '{model}': {cause}"
        super().__init__(f"{self.reason}. To try without a download, add --model demo")


class ModelUnavailableError(FetchError):
    """The hub gave no verdict, so the model may well exist."""


def hub_file(name: str) -> Path:
    """The cached copy of `OWNER/REPO/FILE`, downloaded if need be."""
    owner, repository, file = name.split("/", 2)
    path = HubRepository(f"{owner}/{repository}", None).download([glob.escape(file)], _PICKLES) / file
    if not path.is_file():
        raise StartupError(f"{owner}/{repository} has no file {file}")
    return path


def hub_file_id(name: str) -> str:
    """The hash by which the hub knows the contents of `OWNER/REPO/FILE`. The file is not downloaded."""
    owner, repository, file = name.split("/", 2)
    commit = HubRepository(f"{owner}/{repository}", None).download([]).name
    listing = _listing(f"{owner}/{repository}", commit)
    if listing is not None and file not in listing:
        raise StartupError(f"{owner}/{repository} has no file {file}")
    return listing[file] if listing else commit


def identity_of(repository: str, commit: str, patterns: Sequence[str]) -> str:
    """`REPOSITORY@COMMIT#PATTERNS#DIGEST`, whose digest covers only the files that match.

    A cache that an old huggingface_hub filled lists no files, and then there is only `REPOSITORY@COMMIT`.
    """
    if (listing := _listing(repository, commit)) is None:
        return f"{repository}@{commit}"
    names = filter_repo_objects(sorted(listing), allow_patterns=list(patterns), ignore_patterns=list(_NEVER_LOADED))
    digest = hashlib.sha256("".join(f"{name} {listing[name]}\n" for name in names).encode()).hexdigest()
    return f"{repository}@{commit}#{','.join(patterns)}#{digest}"


def cached_commits(repository: str) -> list[str]:
    folder = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repository, repo_type="model")
    return sorted(path.name for path in folder.glob("snapshots/*"))


def _listing(repository: str, commit: str) -> dict[str, str] | None:
    """Each file's Git hash, from the list that a download leaves in the cache."""
    try:
        return {file.path: file.blob_id for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)}
    except hub_errors.CachedRepoTreeNotFoundError:
        return None


class HubRepository:
    """Fetches one repository's files.

    Every download after the first is pinned to the commit that the first one found.
    """

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self._revision = revision
        self._refusal = self._look_up()

    def download(self, patterns: Sequence[str], ignored: Sequence[str] = _NEVER_LOADED) -> Path:
        """The snapshot's folder. If the hub gave no answer, the cache alone must hold the files."""
        for retries_left in range(_RETRIES, -1, -1):
            try:
                folder = huggingface_hub.snapshot_download(
                    self._repository,
                    revision=self._revision,
                    allow_patterns=list(patterns),
                    ignore_patterns=list(ignored),
                    local_files_only=self._refusal is not None,
                )
                break
            except _HUB_ERRORS as error:
                failure = self._refusal or self._explain(error)
                if self._refusal or not retries_left or not isinstance(failure, ModelUnavailableError):
                    raise failure from None
                # The library does not retry a download's own look-ups. This one waits until the hub answers again.
                self._refusal = self._look_up()
        self._revision = Path(folder).name
        Path(folder).mkdir(parents=True, exist_ok=True)  # Without it, a snapshot of no files is unknown offline.
        return Path(folder)

    def identity(self, patterns: Sequence[str]) -> str:
        """Of the files that match, in the commit of the first download."""
        return identity_of(self._repository, str(self._revision), patterns)

    def _look_up(self) -> FetchError | None:
        """The library's own look-up has no retries and no time limit, and would hang where packets are dropped."""
        revision = f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
        try:
            validate_repo_id(self._repository)
            reply = http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{self._repository}{revision}",
                headers=build_hf_headers(),
                timeout=_ANSWER_TIMEOUT_S,
                max_retries=_RETRIES,
                retry_on_exceptions=_PASSING_ERRORS,
            )
            hf_raise_for_status(reply)
        except _HUB_ERRORS as error:
            return self._explain(error)
        return None

    def _explain(self, error: Exception) -> FetchError:
        model = self._repository
        match error:
            case hub_errors.OfflineModeIsEnabled():
                cause = "it is no folder here, HF_HUB_OFFLINE is set and the cache lacks its files"
                return ModelUnavailableError(model, f"{cause}; run `stagepipe pull` while online")
            case hub_errors.HFValidationError():
                return FetchError(model, "it is neither a folder nor a valid hub id")
            case hub_errors.RevisionNotFoundError():
                return FetchError(model, f"it has no revision '{self._revision}'")
            case hub_errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403, 404):
                # A bare 403 is as likely to be a firewall's as the hub's.
                is_verdict = status != 403 or isinstance(error, hub_errors.RepositoryNotFoundError)
                cause = f"it is no folder here, and the hub answered {status}"
                advice = "check the id, and set HF_TOKEN if the model is private or gated"
                return (FetchError if is_verdict else ModelUnavailableError)(model, f"{cause}; {advice}")
            case httpx.TransportError():
                cause = f"it is no folder here, the hub cannot be reached ({type(error).__name__}: {error})"
                return ModelUnavailableError(model, f"{cause} and the cache lacks its files")
        return ModelUnavailableError(model, str(error).strip().split("\n")[0] or type(error).__name__)
