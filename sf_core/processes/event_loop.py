"""A station is an event loop and the components on it: a process's worth of work, wherever it is run."""

import math
import selectors
import socket
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from contextlib import ExitStack

import numpy as np

from sf_core.envs.batch import NO_ENV
from sf_core.errors import RunError, UsageError
from sf_core.monitor.time_report import STARTING, WAITING
from sf_core.processes.channel import Channel
from sf_core.processes.cpus import release_freed_memory
from sf_core.processes.worker import Worker
from sf_core.sampling.shared_arrays import SharedArrays
from sf_core.workers.messages import Command, Connect, Connected, Finished, Heartbeat, Reporter, Stop

HEARTBEAT_SECONDS = 0.5
IDLE_SECONDS = 0.05
FINISHING_SECONDS = 2.0  # that long work may go on for after a stop


class Stopwatch:
    """`with stopwatch("activity")` adds up wall time. It is on the path of every step, so it is no generator."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running: list[tuple[str, float]] = []

    def __call__(self, activity: str) -> "Stopwatch":
        self._running.append((activity, time.perf_counter()))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        activity, started = self._running.pop()
        self.seconds[activity] += time.perf_counter() - started


class EventLoop:
    """The runner keeps it as it was wired, so a process that dies is replaced by starting its station again."""

    def __init__(self, name: str, threads: int = 1, cpus: tuple[int, ...] | None = None, niceness: int = 0) -> None:
        self.name, self.threads, self.cpus, self.niceness = name, threads, cpus, niceness
        self.workers: list[Worker] = []
        self.peers: set[str] = set()  # the stations that it exchanges signals with
        self.restarts = 0
        self.timed = Stopwatch()
        self._shared = SharedArrays({"busy_env": ((1,), np.int64)})
        self._handlers: list[Callable[..., None]] = []
        self._channels: dict[str, Channel] = {}
        self._congested: set[Channel] = set()
        self._commands: deque[Command] = deque()
        self._has_news = False
        self._next_heartbeat, self._stopped_at = 0.0, math.inf

    @property
    def busy_env(self) -> np.ndarray:
        """Which env is being called. It is shared, so the runner can name the one that hung or crashed."""
        return self._shared["busy_env"]

    @property
    def has_own_process(self) -> bool:
        return self._runner is not None

    @property
    def stopping(self) -> bool:
        return self._stopped_at < math.inf

    def register(self, handler: Callable[..., None]) -> int:
        self._handlers.append(handler)
        return len(self._handlers) - 1

    def attach(self, report: Reporter, runner: Channel | None = None) -> None:
        """The first thing done where the station will run."""
        self.report, self._runner = report, runner
        self.busy_env[0] = NO_ENV
        self._selector = selectors.DefaultSelector()
        if runner:
            self._selector.register(runner, selectors.EVENT_READ, runner)

    def run(self) -> Generator[None, None, None]:
        """Start the components and serve them, yielding between turns for as long as the caller goes on."""
        with self.timed(STARTING):
            for worker in self.workers:
                for progress in worker.start():
                    self.report(Heartbeat(progress))
                    self._take_input(0)
                    yield

        release_freed_memory()
        while True:
            self._beat_if_due()
            if self._has_news:
                self._take_input(0)
            else:
                with self.timed(WAITING):
                    self._listen(IDLE_SECONDS)
                self._follow_commands()
            yield
            self._has_news = False
            for worker in self.workers:
                if worker.work():
                    self._has_news = True

    def deliver(self, event_loop: str, address: int, arguments: tuple[int, ...]) -> None:
        if event_loop == self.name:
            self._handlers[address](*arguments)
            self._has_news = True
        elif channel := self._channels.get(event_loop):  # otherwise the sender repeats it once they are connected
            channel.send((address, arguments))
            self._congested.add(channel)

    def is_out_of_time(self) -> bool:
        """For work that can take minutes to ask often. It keeps up the heartbeat, and hears a stop."""
        if self._beat_if_due():
            self._listen(0)
        return time.monotonic() - self._stopped_at > FINISHING_SECONDS

    def stop(self) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())

    def handle_command(self, command: Command) -> None:
        for worker in self.workers:
            worker.handle_command(command)

    def save_work(self) -> None:
        try:
            for worker in self.workers:
                worker.save_work()
        except (RunError, UsageError):
            raise
        except Exception as error:  # unlike other faults while stopping, this one loses work
            raise RunError(f"The last save failed:\n{''.join(traceback.format_exception(error)).rstrip()}") from error

    def close(self) -> None:
        with ExitStack() as closing:  # one component's failure must not keep another's simulators running
            closing.callback(self._selector.close)
            closing.callback(self.report, Finished(dict(self.timed.seconds)))
            for worker in self.workers:
                closing.callback(worker.close)

    def _beat_if_due(self) -> bool:
        if due := (now := time.monotonic()) >= self._next_heartbeat:
            self.report(Heartbeat(None, dict(self.timed.seconds)))
            self._next_heartbeat = now + HEARTBEAT_SECONDS
        return due

    def _take_input(self, seconds: float) -> None:
        self._listen(seconds)
        self._follow_commands()

    def _listen(self, seconds: float) -> None:
        if self._congested:
            self._congested = {channel for channel in self._congested if not channel.flush()}
        if not self._selector.get_map():  # as in serial mode. Windows cannot select on nothing
            if seconds:
                time.sleep(seconds)
            return
        for key, _ in self._selector.select(0 if self._commands else seconds):
            channel: Channel = key.data
            messages = channel.receive()
            if channel is not self._runner:
                for address, arguments in messages:
                    self._handlers[address](*arguments)
            else:
                self._commands += messages
                if channel.ended or Stop() in messages:
                    self.stop()
            if channel.ended:
                self._selector.unregister(channel)

    def _follow_commands(self) -> None:
        while self._commands:
            command = self._commands.popleft()
            if isinstance(command, Connect):
                assert self._runner is not None
                self._connect(command.peer, self._runner.attachments.popleft())
                self.report(Connected())
            else:
                self.handle_command(command)

    def _connect(self, peer: str, end: socket.socket) -> None:
        if old := self._channels.get(peer):
            if not old.ended:
                self._selector.unregister(old)
            old.close()
        channel = self._channels[peer] = Channel(end)
        self._selector.register(channel, selectors.EVENT_READ, channel)
        for worker in self.workers:
            worker.on_connected({signal for signal, (event_loop, _) in worker.receivers.items() if event_loop == peer})
