"""Uploads to and downloads from the Hugging Face Hub, with retries and readable errors."""

import contextlib
import filecmp
import json
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from sf_core.config.sections import LocationConfig
from sf_core.errors import RunError, UsageError
from sf_core.storage.folder import RunFolder

log = logging.getLogger(__name__)


# The keys are paths in the repository. The client would read a file twice, and a live run changes some.
Files = dict[str, bytes]
Result = TypeVar("Result")

RETRY_SECONDS = (1, 4)  # The client retries transfers and listings, but not a look-up, creation or commit.
RATE_LIMIT_SECONDS = 300  # The Hub counts requests over a window this long.
ANSWER_SECONDS = 20.0
SLOWEST_UPLOAD = 20_000  # This is in bytes a second.
LONGEST_NAME = 96
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
HOW_TO_LOG_IN = (
    "Run `hf auth login`, or set HF_TOKEN, with a token that may write (https://huggingface.co/settings/tokens)."
)

# The file names are untrusted, so only those that a run is known to have are downloaded.
AGENT = re.compile(r"(config|cfg)\.json|checkpoint_p\d+/\w[\w.+-]*\.pth")
EXTRAS = re.compile(r"README\.md|replay\.mp4|learning_curve\.png|\.summary/\d+/events\.out\.tfevents\.[\w.-]+")
SAFE_TORCH = "2.10"  # In earlier versions, a crafted checkpoint can run code despite weights_only=True.


@dataclass(frozen=True)
class Destination:
    """The repository to publish to, as USER/NAME, and whether it must be private."""

    repository: str
    private: bool


def check_destination(repository: str | None, env: str, private: bool) -> Destination:
    """Check the login and the repository's name, owner and visibility, without creating anything.

    Call it before any episode is played. Without `repository`, the name is derived from the env's.
    """
    if not get_token():
        raise UsageError(f"Publishing needs a Hugging Face login. {HOW_TO_LOG_IN}")
    api = HfApi()
    user = _attempt("Logging in", api.whoami)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UsageError(f"Your Hugging Face token is read-only. {HOW_TO_LOG_IN}")

    name = repository or f"sample-forge-{plain_name(env)}"[:LONGEST_NAME].rstrip("-")
    name = name if "/" in name else f"{user['name']}/{name}"
    check_name(name)
    owners = [user["name"], *(organisation["name"] for organisation in user.get("orgs", ()))]
    if (owner := name.partition("/")[0]).lower() not in map(str.lower, owners):
        raise UsageError(
            f"You are logged in as {user['name']}, who cannot publish under {owner}. "
            f"Begin --hf_repository with {' or '.join(f'{each}/' for each in owners)}, or log in as another user."
        )

    _check_may_write(user, name)

    def is_public() -> bool:
        with contextlib.suppress(RepositoryNotFoundError):
            return not api.model_info(name).private
        return False

    # Asking for a private repository does not change one that exists.
    if private and _attempt(f"Looking up {name}", is_public):
        raise UsageError(f"{name} exists and is public. Make it private on the Hub, or choose another --hf_repository.")
    return Destination(name, private)


def _check_may_write(user: Mapping[str, Any], repository: str) -> None:
    """Refuse a member who may only read, and a fine-grained token with no right to write there."""
    owner = repository.partition("/")[0].lower()
    for organisation in user.get("orgs", ()):
        if organisation["name"].lower() == owner and organisation.get("roleInOrg") == "read":
            raise UsageError(
                f"Your role in {organisation['name']} may only read. Ask for more, or publish under your own name."
            )
    scopes = user.get("auth", {}).get("accessToken", {}).get("fineGrained", {}).get("scoped")
    there = (scope for scope in scopes or () if str(scope["entity"].get("name")).lower() in (owner, repository.lower()))
    if scopes is not None and not any(
        re.fullmatch(r"repo\..*write", right) for scope in there for right in scope["permissions"]
    ):
        raise UsageError(f"Your fine-grained token may not write to {repository}. {HOW_TO_LOG_IN}")


def published_config(repository: str) -> dict[str, Any] | None:
    """Return the config of the agent in a repository, which is empty if unreadable, or None if it holds no agent."""
    api = HfApi()

    def fetch() -> dict[str, Any] | None:
        try:
            names = list(api.list_repo_files(repository))
        except RepositoryNotFoundError:
            return None
        if not any(name.startswith("checkpoint_p") for name in names):
            return None
        for name in (name for name in ("config.json", "cfg.json") if name in names):
            path = api.hf_hub_download(repository, name)
            with contextlib.suppress(OSError, TypeError, ValueError, RecursionError):
                return dict(json.loads(Path(path).read_bytes()))
        return {}

    return _attempt(f"Looking up {repository}", fetch)


def plain_name(env: str) -> str:
    """Reduce an env's name to the characters that the Hub allows for a repository, a tag or a data set."""
    return re.sub(r"\W+", "-", env, flags=re.ASCII).strip("-") or "env"


def check_name(name: str) -> None:
    """Raise UsageError unless `name` is a valid USER/NAME."""
    if os.path.isfile(name):  # noqa: PTH113
        raise UsageError(f"{name} is a file here, so it is not sent to the Hub as a repository's name. Give USER/NAME.")
    with contextlib.suppress(HFValidationError):
        validate_repo_id(name)
        if "/" in name:
            return
    raise UsageError(
        f"--hf_repository must be USER/NAME, in up to {LONGEST_NAME} letters, digits and single '-_.', not {name!r}."
    )


def upload(destination: Destination, files: Files, replaced: re.Pattern[str]) -> str:
    """Upload `files` in one commit that deletes the other files matching `replaced`. Return the repository's URL."""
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

    seconds = 3 * ANSWER_SECONDS + sum(map(len, files.values())) / SLOWEST_UPLOAD
    return _attempt(f"Publishing to {destination.repository}", commit, seconds)


def download(repository: str, choose: Callable[[list[str]], Collection[str]]) -> dict[str, Path]:
    """Download the files that `choose` selects, all from one commit.

    Return their paths in the client's cache, keyed by their paths in the repository.
    """
    api = HfApi()
    action = f"Downloading {repository}"
    advice = "Run `hf auth login` with a token that may read it."

    @_explaining_absence(repository)
    def list_files() -> tuple[str | None, list[str]]:
        commit = api.model_info(repository).sha
        return commit, api.list_repo_files(repository, revision=commit)

    @_explaining_absence(repository)
    def fetch() -> dict[str, Path]:
        return {name: Path(api.hf_hub_download(repository, name, revision=commit)) for name in chosen}

    commit, names = _attempt(action, list_files, advice=advice)
    chosen = choose(names)
    return _attempt(action, fetch, math.inf, advice)  # The client times out a transfer by itself.


@contextlib.contextmanager
def _explaining_absence(repository: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise UsageError(f"{repository} is gated. Ask for access on its page, and run `hf auth login`.") from None
    except RepositoryNotFoundError:  # The Hub does not tell a private one from a missing one.
        raise UsageError(
            f"There is no {repository} on the Hub, or it is private. Check the name, or run `hf auth login`."
        ) from None


def _attempt(
    action: str,
    call: Callable[[], Result],
    seconds: float | None = None,
    advice: str = HOW_TO_LOG_IN,
    waits: tuple[int, ...] = RETRY_SECONDS,
) -> Result:
    """Run `call`, retrying temporary faults after each of `waits` seconds, and turn a failure into a message.

    It is given up after `seconds`, by default those of one answer. `advice` is for a refusal.
    """
    try:
        return _within(seconds or ANSWER_SECONDS, action, call)
    except (RunError, UsageError):
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's and built-in ones.
        replies = (getattr(each, "response", None) for each in (error, error.__cause__))  # A download wraps the error.
        response = next((reply for reply in replies if reply is not None), None)
        status = getattr(response, "status_code", None)
        headers = getattr(response, "headers", {})
        detail = " ".join(str(getattr(error, "server_message", None) or error).split())
        if status in (401, 403):
            raise UsageError(f"{action} was refused by the Hub ({detail}). {advice}") from error
        wait = _wait_asked_for(status, headers) or next(iter(waits), 0)
        if status not in RETRYABLE_STATUSES or not waits or wait > RATE_LIMIT_SECONDS:
            raise RunError(f"{action} failed ({detail}). {_advice(status, wait)}") from error
        log.warning("%s failed (%s). Trying again in %d s.", action, detail, wait)
    time.sleep(wait)
    return _attempt(action, call, seconds, advice, waits[1:])


def _within(seconds: float, action: str, call: Callable[[], Result]) -> Result:
    """Run `call` in a thread that can be left behind, because most of the client's requests would wait for ever."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    began = time.monotonic()
    threading.Thread(target=run, daemon=True).start()
    while not futures.wait([future], min(seconds, ANSWER_SECONDS)).done:
        if (waited := time.monotonic() - began) >= seconds:
            raise RunError(f"{action} got no answer from the Hub in {waited:.0f} s. {_advice(None, 0)}")
        log.info("%s goes on, after %.0f s.", action, waited)
    return future.result()


def _wait_asked_for(status: int | None, headers: Mapping[str, str]) -> int:
    """Return the seconds that the Hub asks us to wait, or 0.

    Every reply has a RateLimit header, which matters only once the limit is reached.
    """
    reset = re.search(r";\s*t=(\d+)", headers.get("RateLimit", "")) if status == 429 else None
    seconds = headers.get("Retry-After", "").strip()
    return int(seconds) if seconds.isdecimal() else int(reset[1]) if reset else 0


def _advice(status: int | None, wait: int) -> str:
    if status is None:
        return "Check the connection to the Hub, then try again."
    if status == 429:
        return f"The Hub's rate limit is reached. Try again in {math.ceil(max(wait, RATE_LIMIT_SECONDS) / 60)} minutes."
    if status in RETRYABLE_STATUSES:
        return f"The Hub has a fault of its own (status {status}). Try again later."
    return f"The Hub rejected the request (status {status}) for that reason."


def pull(repository: str, location: LocationConfig, trust_author: bool) -> None:
    """Download a run into `location`. A different run that is already there is moved aside, never overwritten."""
    _require_safe_loading(repository, trust_author)

    def choose(names: list[str]) -> list[str]:
        if not any(AGENT.fullmatch(name) and name.endswith(".pth") for name in names):
            raise UsageError(f"{repository} has no checkpoint_p0/*.pth, so it is not an agent of ours. Check the name.")
        return [name for name in names if AGENT.fullmatch(name) or EXTRAS.fullmatch(name)]

    folder = RunFolder.at(location)
    files = download(repository, choose)
    if all(_same(folder.path / name, file) for name, file in files.items() if AGENT.fullmatch(name)):
        log.info("%s already holds %s.", folder.path, repository)
        return
    try:
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.path.parent, prefix=".pull-") as scratch:
            whole = Path(scratch, "run")
            for name, file in files.items():
                (whole / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, whole / name)
            if moved := folder.clear("restart", Path(location.train_dir)):
                log.info("Moved the run that was there to %s", moved)
            whole.replace(folder.path)
    except OSError as error:
        raise RunError(f"Cannot write {folder.path}: {error.strerror}. Choose another --train_dir.") from None
    log.info("Downloaded %s to %s", repository, folder.path)


def _require_safe_loading(repository: str, trust_author: bool) -> None:
    is_safe = torch.__version__ >= SAFE_TORCH  # PyTorch's own class compares them as versions
    if is_safe and trust_author:
        log.warning("--trust_author has no effect, because PyTorch %s reads checkpoints safely.", torch.__version__)
    if not (is_safe or trust_author):
        raise UsageError(
            f"{repository} was not downloaded: with PyTorch {torch.__version__}, opening a crafted checkpoint can run "
            f"its author's code (GHSA-63cw-57p8-fm3p). Upgrade to PyTorch {SAFE_TORCH} or newer, or add --trust_author "
            "if you trust whoever published it."
        )


def _same(here: Path, downloaded: Path) -> bool:
    return here.is_file() and filecmp.cmp(here, downloaded, shallow=False)
