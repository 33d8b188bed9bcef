"""The runner's handle on one child process: what it reports, whether it lives, and what it was doing when it failed."""

import contextlib
import logging
import os
import signal
import socket
import time
from multiprocessing.connection import wait

from sf_core.envs.batch import NO_ENV
from sf_core.processes.channel import Channel
from sf_core.processes.child import kill_with_descendants, serve
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.messages import Connected, Failed, Finished, Report
from sf_core.processes.spawning import UNKNOWN_STATUS, start_process
from sf_core.processes.transport import Endpoint
from sf_core.sampling.shared_arrays import Descriptor

log = logging.getLogger(__name__)

CLOSING_SECONDS = 1.0  # for a process that has reported its failure to close its envs
STACK_SECONDS = 0.3
MOST_LAST_READS = 100  # what a dead process left unread fits in far fewer


class ChildHandle:
    """Starts a process that runs `event_loop`, and watches it."""

    def __init__(self, event_loop: EventLoop, endpoint: Endpoint) -> None:
        self.gone = False
        self._event_loop, self._silent_for = event_loop, 0.0
        self._failed = self._finished = False
        event_loop.busy_env[0] = NO_ENV  # here, since the process may die before it could do so itself
        # A stack is written a word at a time, which would soon fill a socket and hold up a crashing process.
        (ours, theirs), (self._stacks, their_stacks) = socket.socketpair(), os.pipe()
        self.channel = Channel(ours)
        try:
            ends = Descriptor(theirs.fileno()), Descriptor(their_stacks)
            self._process = start_process(event_loop.name, serve, event_loop, endpoint, *ends)
        except BaseException:
            self._close_ends()
            raise
        finally:
            theirs.close()
            os.close(their_stacks)
        self._pid = self._process.pid
        log.debug("Started the %s as process %s", event_loop.name, self._pid)

    def poll(self, seconds_passed: float, silence_limit: float) -> list[Report]:
        """Return its new reports, with one `Failed` for whatever ends it, be that an error, a death or a silence."""
        exited = self._process.poll() not in (None, UNKNOWN_STATUS)  # read first: all that it said has arrived
        self.channel.flush()
        reports = self.channel.receive()
        for _ in range(MOST_LAST_READS if exited else 0):
            reports += self.channel.receive()
        self._silent_for = 0.0 if reports else self._silent_for + seconds_passed
        self._finished |= any(isinstance(report, Finished) for report in reports)
        if exited or self.channel.ended:
            self.gone = True
            if not self._finished:
                reports.append(Failed(self._describe_exit()))
        elif self._silent_for > silence_limit:
            self.gone = True
            reports.append(Failed(self._describe_silence(silence_limit)))

        kept = []
        for report in reports:
            if isinstance(report, Connected):
                self.channel.close_delivered()
            fatal = isinstance(report, Failed) and report.kind != "recovered"
            if not (fatal and self._failed):
                kept.append(report)
            self._failed |= fatal
        return kept

    def let_it_close(self) -> None:
        """Give a process that has reported its failure a moment to exit by itself."""
        self._process.poll(0 if self.gone else CLOSING_SECONDS)

    def discard(self) -> None:
        """Kill it and all that it started, and release its descriptors."""
        self._process.kill()
        kill_with_descendants(self._pid)  # simulators outlive the process that started them
        self._process.poll(1.0)
        self._process.close()
        self._close_ends()

    def _close_ends(self) -> None:
        self.channel.close()
        os.close(self._stacks)

    def _describe_exit(self) -> str:
        code = self._process.poll(1.0)
        if code is None or code == UNKNOWN_STATUS:
            return f"died{self._where()}.{self._stack()}"
        if code >= 0:
            return f"exited with status {code}{self._where()}."
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        hint = " The system does that when it runs out of memory." if name == "SIGKILL" else ""
        return f"was killed by {name}{self._where()}.{hint}{self._stack()}"

    def _describe_silence(self, limit: float) -> str:
        if hasattr(signal, "SIGUSR1"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)
                os.kill(self._pid, signal.SIGCONT)  # a stopped process could not answer
            if wait([self._stacks], STACK_SECONDS):
                time.sleep(0.05)  # it writes a word at a time
        return (
            f"sent no heartbeat for {limit:g} s{self._where()}. "
            f"If it was only slow, raise --heartbeat_reporting_interval.{self._stack()}"
        )

    def _where(self) -> str:
        return "" if (env := self._event_loop.busy_env[0]) == NO_ENV else f", in env {env}"

    def _stack(self) -> str:
        text = os.read(self._stacks, 1 << 16).decode(errors="replace") if wait([self._stacks], 0) else ""
        return "\n" + text.partition("Extension modules:")[0].strip() if text else ""
