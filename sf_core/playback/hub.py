"""Talking to the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from sf_core.errors import RunError, UsageError
from sf_core.playback.publication import REPLACED_PREFIXES, Files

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
        raise UsageError(f"--push_to_hub needs a Hugging Face login. {HOW_TO_LOG_IN}")
    api = HfApi()
    with _explained("Logging in"):
        user = api.whoami()
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UsageError(f"Your Hugging Face token is read-only. {HOW_TO_LOG_IN}")

    name = repository or "sample-forge-" + re.sub(r"\W+", "-", env, flags=re.ASCII).strip("-")
    name = name if "/" in name else f"{user['name']}/{name}"
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UsageError(f"--hf_repository must be USER/NAME, in letters, digits and '-_.', not {name!r}.") from None

    # Asking for a private repository does not change one that exists.
    with _explained(f"Looking up {name}"), contextlib.suppress(RepositoryNotFoundError):
        if private and not api.model_info(name).private:
            raise UsageError(
                f"{name} exists and is public. Make it private on the Hub, or choose another --hf_repository."
            )
    return Destination(name, private)


def upload(destination: Destination, files: Files) -> str:
    """Replace the agent in the repository in one commit, and return its address."""
    api = HfApi()
    with _explained(f"Publishing to {destination.repository}"):
        url = api.create_repo(destination.repository, private=destination.private or None, exist_ok=True)
        stale = [
            CommitOperationDelete(path)
            for path in api.list_repo_files(url.repo_id)
            if path.startswith(REPLACED_PREFIXES) and path not in files
        ]
        additions = [CommitOperationAdd(path, source) for path, source in files.items()]
        api.create_commit(url.repo_id, [*stale, *additions], commit_message="Publish an agent from sample-forge")
    return str(url)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's and built-in ones
        status = getattr(getattr(error, "response", None), "status_code", None)
        detail = getattr(error, "server_message", None) or " ".join(str(error).split())
        if status in (401, 403):
            raise UsageError(f"{action} was refused by the Hub ({detail}). {HOW_TO_LOG_IN}") from error
        raise RunError(f"{action} failed ({detail}). Check the connection to the Hub, then try again.") from error
