"""Talking to the Hugging Face Hub."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from sf_core.errors import RunError, UsageError

log = logging.getLogger(__name__)

Files = dict[str, Path | bytes]  # by path in the repository
Result = TypeVar("Result")

RETRY_SECONDS = (1, 4)  # the client retries transfers and listings, but not a look-up, creation or commit
PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
HOW_TO_LOG_IN = (
    "Run `hf auth login`, or set HF_TOKEN, with a token that may write (https://huggingface.co/settings/tokens)."
)


@dataclass(frozen=True)
class Destination:
    repository: str
    private: bool


def check_destination(repository: str | None, env: str, private: bool) -> Destination:
    """Everything that can be known before any episode is played. It creates nothing."""
    if not get_token():
        raise UsageError(f"Publishing needs a Hugging Face login. {HOW_TO_LOG_IN}")
    api = HfApi()
    user = _attempt("Logging in", api.whoami)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UsageError(f"Your Hugging Face token is read-only. {HOW_TO_LOG_IN}")

    name = repository or "sample-forge-" + re.sub(r"\W+", "-", env, flags=re.ASCII).strip("-")
    name = name if "/" in name else f"{user['name']}/{name}"
    check_name(name)

    def is_public() -> bool:
        with contextlib.suppress(RepositoryNotFoundError):
            return not api.model_info(name).private
        return False

    # Asking for a private repository does not change one that exists.
    if private and _attempt(f"Looking up {name}", is_public):
        raise UsageError(f"{name} exists and is public. Make it private on the Hub, or choose another --hf_repository.")
    return Destination(name, private)


def check_name(name: str) -> None:
    with contextlib.suppress(HFValidationError):
        validate_repo_id(name)
        if "/" in name:
            return
    raise UsageError(f"--hf_repository must be USER/NAME, in letters, digits and '-_.', not {name!r}.")


def upload(destination: Destination, files: Files, replaced: re.Pattern[str]) -> str:
    """Replace the agent in the repository in one commit, and return its address."""
    api = HfApi()

    def commit() -> str:
        url = api.create_repo(destination.repository, private=destination.private or None, exist_ok=True)
        stale = [
            CommitOperationDelete(path)
            for path in api.list_repo_files(url.repo_id)
            if replaced.fullmatch(path) and path not in files
        ]
        additions = [CommitOperationAdd(path, source) for path, source in files.items()]
        api.create_commit(url.repo_id, [*stale, *additions], commit_message="Publish an agent from sample-forge")
        return str(url)

    return _attempt(f"Publishing to {destination.repository}", commit)


def download(repository: str, choose: Callable[[list[str]], Collection[str]]) -> dict[str, Path]:
    """The chosen files of one commit, in the client's cache, by their paths in the repository."""
    api = HfApi()

    def fetch() -> dict[str, Path]:
        try:
            commit = api.model_info(repository).sha
            chosen = choose(api.list_repo_files(repository, revision=commit))
            return {name: Path(api.hf_hub_download(repository, name, revision=commit)) for name in chosen}
        except GatedRepoError:
            raise UsageError(f"{repository} is gated. Ask for access on its page, and run `hf auth login`.") from None
        except RepositoryNotFoundError:  # the Hub does not tell a private one from a missing one
            raise UsageError(
                f"There is no {repository} on the Hub, or it is private. Check the name, or run `hf auth login`."
            ) from None

    return _attempt(f"Downloading {repository}", fetch)


def _attempt(action: str, call: Callable[[], Result], waits: tuple[int, ...] = RETRY_SECONDS) -> Result:
    try:
        return call()
    except UsageError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's and built-in ones
        status = getattr(getattr(error, "response", None), "status_code", None)
        detail = getattr(error, "server_message", None) or " ".join(str(error).split())
        if status in (401, 403):
            raise UsageError(f"{action} was refused by the Hub ({detail}). {HOW_TO_LOG_IN}") from error
        if status not in PASSING_FAULTS or not waits:
            raise RunError(f"{action} failed ({detail}). Check the connection to the Hub, then try again.") from error
        log.warning("%s failed (%s). Trying again in %d s.", action, detail, waits[0])
    time.sleep(waits[0])
    return _attempt(action, call, waits[1:])
