"""Where stations run: a process each, or all in this one. Either way the runner sees the same reports."""

import contextlib
import logging
import multiprocessing
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from sf_core.models.devices import limited_to
from sf_core.runtime.child import kill_with_descendants, serve
from sf_core.runtime.cpus import keep_freed_memory
from sf_core.runtime.messages import Command, Failed, Finished, Report, Stop
from sf_core.runtime.spawning import start_process
from sf_core.runtime.station import Station, describe_failure

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SHORTEST_POLL_SECONDS = 0.02  # each wake-up takes a CPU from a worker, so reports are read several at a time

Reports = Iterator[tuple[str, Report]]  # with the name of the station that sent each


class Host(ABC):
    names: list[str]

    @abstractmethod
    def poll(self) -> Reports:
        """What has been reported, after waiting briefly. A death or a silence comes as `Failed`."""

    @abstractmethod
    def send(self, name: str, command: Command) -> None: ...

    @abstractmethod
    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        """Stop every station in good order, for as long as `may_wait` allows each."""

    @abstractmethod
    def close(self) -> None:
        """Leave nothing running."""


@dataclass
class _Child:
    process: BaseProcess
    pipe: Connection
    heard_at: float = field(default_factory=time.monotonic)
    said_goodbye: bool = False


class ProcessHost(Host):
    """The runner touches no queue: a process killed inside one can block its other users for ever."""

    def __init__(self, stations: Sequence[Station], silence_limit: float) -> None:
        self.names = [station.name for station in stations]
        self._silence_limit, self._polled_at = silence_limit, 0.0
        self._children: dict[str, _Child] = {}
        # Freed queue memory would be handed out again while the children still use it.
        self._stations = stations
        try:
            for station in stations:
                ours, theirs = multiprocessing.Pipe()
                with theirs:
                    process = start_process(station.name, serve, station, theirs, dict(os.environ))
                self._children[station.name] = _Child(process, ours)
                log.debug("Started the %s as process %s", station.name, process.pid)
        except BaseException:
            self.close()
            raise

    def poll(self) -> Reports:
        time.sleep(max(0.0, self._polled_at + SHORTEST_POLL_SECONDS - time.monotonic()))
        self._polled_at, children = time.monotonic(), self._children.values()
        pipes = [child.pipe for child in children if not child.pipe.closed]
        wait([*pipes, *(child.process.sentinel for child in children)], POLL_SECONDS)
        for name, child in list(self._children.items()):
            exit_code = child.process.exitcode  # read first: everything said before the exit is in the pipe
            for report in _drain(child):
                yield name, report
            if exit_code is not None:
                self._discard(name)
                if not child.said_goodbye:
                    yield name, Failed(_describe_exit(exit_code))
            elif time.monotonic() - child.heard_at > self._silence_limit:
                _show_stack(child.process)
                self._discard(name)
                yield (
                    name,
                    Failed(
                        f"sent no heartbeat for {self._silence_limit:g} s. "
                        "If it was only slow, raise --heartbeat_reporting_interval."
                    ),
                )

    def send(self, name: str, command: Command) -> None:
        if name in self._children:
            with contextlib.suppress(OSError):  # `poll` reports the death
                self._children[name].pipe.send(command)

    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        for name in self._children:
            self.send(name, Stop())
        while self._children:
            yield from self.poll()
            for name in [name for name in self._children if not may_wait(name)]:
                log.warning("Killed the %s, which did not stop in time.", name)
                self._discard(name)

    def close(self) -> None:
        for name in list(self._children):
            self._discard(name)

    def _discard(self, name: str) -> None:
        child = self._children.pop(name)
        assert child.process.pid is not None
        child.process.kill()
        kill_with_descendants(child.process.pid)  # simulators outlive the process that started them
        child.process.join(1.0)
        child.pipe.close()


class SerialHost(Host):
    def __init__(self, station: Station) -> None:
        self.names = [station.name]
        self._station = station
        self._reports: list[Report] = []
        station.attach(self._reports.append)
        self._turns = station.run()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(limited_to(station.threads))
        self._cleanup.callback(station.close)
        keep_freed_memory()

    def poll(self) -> Reports:
        self._guarded(self._work_until_there_is_news)
        return self._take_reports()

    def send(self, name: str, command: Command) -> None:
        self._guarded(lambda: self._station.obey(command))

    def stop(self, may_wait: Callable[[str], bool]) -> Reports:
        self._guarded(self._station.save_work)
        self._guarded(self.close)
        return self._take_reports()

    def close(self) -> None:
        self._cleanup.close()

    def _work_until_there_is_news(self) -> None:
        for _ in self._turns:
            if self._reports:
                return

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._reports.append(describe_failure(error))

    def _take_reports(self) -> Reports:
        while self._reports:
            yield self._station.name, self._reports.pop(0)


def open_host(stations: Sequence[Station], serial: bool, silence_limit: float) -> Host:
    return SerialHost(stations[0]) if serial else ProcessHost(stations, silence_limit)


def _drain(child: _Child) -> Iterator[Report]:
    try:
        for _ in range(1000):  # a talkative child must not keep the runner from the others
            if child.pipe.closed or not child.pipe.poll():
                return
            report = child.pipe.recv()
            child.heard_at = time.monotonic()
            child.said_goodbye |= isinstance(report, Finished | Failed)
            yield report
    except (EOFError, OSError):
        child.pipe.close()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}."
    hint = " The system does that when it runs out of memory." if signal.Signals(-code).name == "SIGKILL" else ""
    return f"was killed by {signal.Signals(-code).name}.{hint}"


def _show_stack(process: BaseProcess) -> None:
    if hasattr(signal, "SIGUSR1") and process.pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
        time.sleep(0.3)  # it writes to standard error
