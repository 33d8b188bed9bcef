"""The engines of one match, linked over loopback. They wait for each other, so one that is lost would hang the rest."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sf_envs.doom import sweeper

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.25
STALL_SECONDS = 30
LEAST_START_SECONDS = 5  # before which an engine that is missing may not have been launched yet


class Network:
    """A port, and a watchdog that kills every engine of the match once a call to them cannot return."""

    def __init__(self, players: int, scratch: Path) -> None:
        self._players, self._scratch = players, scratch
        self._reservation = _reserve_port()
        self._port = self._reservation.getsockname()[1]
        self.threads = ThreadPoolExecutor(players)
        self._call: object = None  # the one under way
        self._patience, self._closed = 0.0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def arguments(self, seat: int) -> str:
        role = f"-join {LOOPBACK}:{self._port}" if seat else f"-host {self._players} -port {self._port} -netmode 0"
        return f"{role} +viz_connect_timeout {STALL_SECONDS}"

    @contextlib.contextmanager
    def watched(self, patience: float = 0.0) -> Iterator[None]:
        self._call, self._patience = object(), patience
        try:
            yield
        finally:
            self._call = None

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """The engines inherit no terminal, or they would fill it with their handshakes."""
        sys.stdout.flush()
        with self.watched(LEAST_START_SECONDS), contextlib.ExitStack() as undo:
            nowhere = undo.enter_context(Path(os.devnull).open("wb"))
            for stream in (1, 2):
                undo.callback(os.close, kept := os.dup(stream))
                undo.callback(os.dup2, kept, stream)
                os.dup2(nowhere.fileno(), stream)
            yield

    def close(self) -> None:
        self._closed.set()
        self._kill()
        self._reservation.close()
        self.threads.shutdown(wait=False)

    def _watch(self) -> None:
        """It counts its own polls, so that time in which the whole job was suspended is no stall."""
        call, seconds = None, 0.0
        while not self._closed.wait(POLL_SECONDS):
            seconds = seconds + POLL_SECONDS if self._call is not None and self._call is call else 0.0
            call = self._call
            if seconds > STALL_SECONDS or (seconds > self._patience and len(self._engines()) < self._players):
                self._kill()

    def _kill(self) -> None:
        for pid in self._engines():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _engines(self) -> list[int]:
        marks, found = (f"\0-port\0{self._port}\0", f"\0{LOOPBACK}:{self._port}\0"), []
        for pid in sweeper.working_in(self._scratch):
            with contextlib.suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
                found += [pid] * any(mark in command for mark in marks)
        return found


def _reserve_port() -> socket.socket:
    """The engine binds its UDP port only later. Holding the TCP port of that number keeps other matches off it."""
    while True:
        reservation = socket.socket()
        reservation.bind((LOOPBACK, 0))
        with socket.socket(type=socket.SOCK_DGRAM) as trial, contextlib.suppress(OSError):
            trial.bind(reservation.getsockname())
            return reservation
        reservation.close()
