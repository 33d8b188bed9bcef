"""The failures that are reported as a message, not as a traceback of ours."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy; the CLI exits with status 2."""


class RunError(RuntimeError):
    """A run or an upload failed; the CLI exits with status 1.

    If the user's code raised an exception, the message has its traceback, and `__cause__` is that exception.
    """


class EnvFault(RunError):
    """An env broke Gymnasium's contract. The message names the fault and the fix."""


class RankLost(RunError):
    """Another rank has failed or exited. No exchange is half done, so the weights are those of the last full step."""


def did_you_mean(name: str, candidates: Iterable[str], otherwise: str, prefix: str = "") -> str:
    """Suggest up to three candidates that resemble `name`, each after `prefix`, or else return `otherwise`."""
    matches = difflib.get_close_matches(name, list(candidates), n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(prefix + match for match in matches)}?" if matches else otherwise
