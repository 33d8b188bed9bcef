"""The engines of one match, connected over loopback. They run in lockstep, so losing one would hang the rest."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

import vizdoom

from sf_envs.doom import sweeper
from sf_envs.doom.engine import output_to

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.25
STALL_SECONDS = 30
LAUNCH_SECONDS = 5


class Network:
    """Starts and steps a match's engines together. A watchdog kills them all once a call to them cannot return."""

    def __init__(self, players: int, scratch: Path) -> None:
        self._players = players
        self._scratch = scratch
        self._reservation = _reserve_port()
        self._port = self._reservation.getsockname()[1]
        self._threads = ThreadPoolExecutor(players)
        self._call: object = None  # This is the call under way.
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def arguments(self, agent_index: int) -> str:
        """Return the engine's arguments for one agent. Agent 0 hosts the match, and the others join it."""
        role = (
            f"-join {LOOPBACK}:{self._port}" if agent_index else f"-host {self._players} -port {self._port} -netmode 0"
        )
        return f"{role} +viz_connect_timeout {STALL_SECONDS}"

    def start(self, games: Sequence[vizdoom.DoomGame]) -> None:
        """Start every engine, and wait until they have connected.

        An `init` whose engine has died may never return, so each runs in a daemon thread.
        """
        starts: list[Future[None]] = []
        # The engines would fill the terminal with their handshakes.
        with Path(os.devnull).open("wb") as nowhere, output_to(nowhere):
            for game in games:
                starts.append(start := Future[None]())
                threading.Thread(target=_fulfil, args=(start, game.init), daemon=True).start()
                deadline = time.monotonic() + LAUNCH_SECONDS  # Launches are kept apart, lest they race.
                while len(self._engines()) < len(starts) and not start.done() and time.monotonic() < deadline:
                    time.sleep(0.01)
        done, waiting = wait(starts, STALL_SECONDS + LAUNCH_SECONDS, FIRST_EXCEPTION)
        for start in done:
            start.result()
        if waiting:
            raise TimeoutError("The engines of a match did not find each other.")

    def call(self, function: Callable[[vizdoom.DoomGame], None], games: Sequence[vizdoom.DoomGame]) -> None:
        """Call `function` on every engine concurrently. Called one after another, they can hang."""
        self._call = object()
        others = [self._threads.submit(function, game) for game in games[1:]]
        try:
            function(games[0])
        finally:
            wait(others)
            self._call = None
        for other in others:
            other.result()

    def close(self) -> None:
        self._closed.set()
        self._kill()
        self._reservation.close()
        self._threads.shutdown(wait=False)

    def _watch(self) -> None:
        """Kill the engines if a call stalls or one of them dies during it.

        Time is counted in polls, so that suspending the whole job does not look like a stall.
        """
        call = None
        seconds = 0.0
        while not self._closed.wait(POLL_SECONDS):
            seconds = seconds + POLL_SECONDS if self._call is not None and self._call is call else 0.0
            call = self._call
            if seconds > STALL_SECONDS or (seconds and len(self._engines()) < self._players):
                self._kill()

    def _kill(self) -> None:
        for pid in self._engines():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _engines(self) -> list[int]:
        marks = f" -port {self._port} ", f" {LOOPBACK}:{self._port} "
        commands = sweeper.working_in(self._scratch)
        return [pid for pid, words in commands.items() if any(mark in " ".join([*words, ""]) for mark in marks)]


def _fulfil(future: Future[None], function: Callable[[], None]) -> None:
    try:
        function()
        future.set_result(None)
    except Exception as error:
        future.set_exception(error)


def _reserve_port() -> socket.socket:
    """Find a free UDP port, and return a TCP socket bound to the same number.

    The engine binds its UDP port only later. Until then, the TCP socket keeps other matches off it.
    """
    while True:
        reservation = socket.socket()
        reservation.bind((LOOPBACK, 0))
        with socket.socket(type=socket.SOCK_DGRAM) as trial, contextlib.suppress(OSError):
            trial.bind(reservation.getsockname())
            return reservation
        reservation.close()
