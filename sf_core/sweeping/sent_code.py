"""Handing the user's code to a trial's process. It arrives on standard input, and is never kept in a run."""

import pickle
import sys
from collections.abc import Mapping
from typing import Any

from sf_core.processes.cloudpickled import CloudpickleWrapper, SentRegistry

# The search path comes first, because unpickling may import the user's modules.
RECEIVER = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
registry, code = pickle.load(sys.stdin.buffer)
registry.register()
sys.argv += pickle.load(sys.stdin.buffer)
import sf_core
sys.exit(sf_core.main(**code.value))
"""


def packed(code: Mapping[str, Any]) -> bytes:
    """Return what `RECEIVER` reads: the keywords of `sf_core.main`, and the env ids that are registered here."""
    return pickle.dumps(sys.path) + pickle.dumps((SentRegistry(), CloudpickleWrapper(dict(code), "Your code")))
