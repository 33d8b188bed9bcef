"""A network namespace for the engines of a match. ViZDoom binds its ports on every interface that it can see."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import vizdoom

from sf_core import UsageError

READY = "ready"
# This program turns the new namespace's loopback on, as `ip link set lo up` would. It then keeps the namespace open.
HOLDER = f"""
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("{READY}", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def isolated_engine(scratch: Path) -> Iterator[str]:
    """Yield a program that starts an engine in a new namespace, which has loopback alone and ends with its engines."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        raise _refusal("unshare and nsenter are not installed")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-I", "-S", "-c", HOLDER]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as holder:
        assert holder.stdout and holder.stderr
        if holder.stdout.readline().strip() != READY:
            raise _refusal(holder.stderr.read().strip().rpartition("\n")[2])
        entering = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        script = scratch / f"engine-{holder.pid}"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*entering, vizdoom.exe_path])} "$@"\n')
        script.chmod(0o700)
        if not os.access(script, os.X_OK):
            raise _refusal(f"no program may run from {scratch.parent}, which TMPDIR chooses")
        yield str(script)
        script.unlink()


def _refusal(cause: str) -> UsageError:
    return UsageError(
        f"A match between agents would open ports on every network interface, and it cannot get a network of its own "
        f"({cause}). If a container or a firewall guards those ports, add --isolate_matches=False."
    )
