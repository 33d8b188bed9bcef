"""Starting processes quickly and cleanly. This module imports no PyTorch, so it can act before the runner does.

Children are forked from a server that has imported PyTorch and run none of it: they start in milliseconds
and share those pages, yet inherit no threads and no CUDA state from the user's process.
"""

import multiprocessing
import os
import signal
import sys
import types
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from sf_core.stopping import STOP_SIGNALS, blocking

HAS_FORK_SERVER = "forkserver" in multiprocessing.get_all_start_methods()
# A heap in huge pages spares address translations, which cost most in virtual machines. glibc reads this at launch.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def warm_up() -> None:
    """Let the server do its imports while the caller does its own."""
    if not HAS_FORK_SERVER:
        return
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(["sf_core.runtime.preload"])
    resource_tracker.ensure_running()  # first, because it unblocks signals
    tuned = {name: value for name, value in HUGE_PAGES.items() if name not in os.environ}
    os.environ.update(tuned)
    try:
        with blocking(*STOP_SIGNALS):  # it reports the children's exits, so it must outlive a signal to our whole group
            forkserver.ensure_running()
        if server := getattr(forkserver._forkserver, "_forkserver_pid", None):
            os.kill(server, signal.SIGCONT)  # asking a stopped one for a child would wait for ever
    finally:
        for name in tuned:
            del os.environ[name]


def start_process(name: str, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    warm_up()
    context: Any = multiprocessing.get_context("forkserver" if HAS_FORK_SERVER else "spawn")
    process = context.Process(name=name, target=target, args=arguments)
    # A child would run the user's script again to find its names. Ours need none, so it needs no __main__ guard.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process
