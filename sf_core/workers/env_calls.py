"""What a callback has set on the envs, in the form that a checkpoint stores, so that a resume can set it again.

A checkpoint maps each method's name to its latest arguments as JSON, or to None if they are not plain values.
"""

import json
from collections.abc import Mapping
from typing import Any

from sf_core.config import keywords
from sf_core.errors import UsageError
from sf_core.experiment.limits import MOST_PICKLE_BYTES
from sf_core.experiment.trust import may_hold_a_path
from sf_core.processes.cloudpickled import CloudpickleWrapper
from sf_core.workers.messages import CallEnvs, ShapeRewards

EnvCall = CallEnvs | ShapeRewards

SHAPING = "set_reward_shaping for the policy"
MOST_BYTES = MOST_PICKLE_BYTES // 8  # of one call


def stored_form(call: EnvCall) -> tuple[str, str | None]:
    """Return a call's name and arguments, as a checkpoint holds them."""
    name, arguments = (
        (call.method, list(call.arguments.value)) if isinstance(call, CallEnvs) else (SHAPING, [call.scheme])
    )
    try:
        text = json.dumps(keywords.encode(arguments))
    except (UsageError, RecursionError):
        return name, None
    return name, text if len(text) <= MOST_BYTES else None


def restored_calls(stored: Mapping[str, Any], policy: int, is_own: bool) -> list[EnvCall]:
    """Rebuild a policy's stored calls. Those of another user's run may not name a private method or a file."""
    calls: list[EnvCall] = []
    for name, text in stored.items():
        if text is None:
            continue
        try:
            encoded = json.loads(text)
            arguments = tuple(keywords.decode(encoded))
            is_plain = not (name.startswith("_") or may_hold_a_path(encoded))
            wrapped = CloudpickleWrapper(arguments, f"An argument of {name}")
            calls.append(ShapeRewards(policy, *arguments) if name == SHAPING else CallEnvs(name, wrapped))
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise UsageError(
                "The checkpoint's calls of the envs are malformed. Start from it with --warm_start."
            ) from None
        if not (is_own or is_plain):
            raise UsageError(
                f"This run is from elsewhere, and would call its envs' {name!r:.60} with {text:.100}. "
                "Start a new run from its weights with --warm_start."
            )
    return calls
