"""The transport of `--transport=signal_slot`: signal-slot-mp over one faster-fifo queue for each process.

A queue has a lock that all its users share. A process that dies inside a queue call can leave it locked, and then
blocks the others whatever their time-outs. So this transport cannot reconnect: after a death, no queue is used again.
"""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from queue import Full
from typing import Any

import faster_fifo
import numpy as np
from signal_slot import signal_slot

from sf_core.errors import RunError
from sf_core.processes.sockets import Channel, Endpoint, Receiver, Transport
from sf_core.sampling.shared_arrays import SharedArrays

SIGNAL_BYTES = 128  # A signal takes under 100 bytes.
QUEUE_STATE_BYTES = 4096  # A queue's lock, conditions and counters take a few hundred bytes.
BLOCKED_SECONDS = 0.25  # No queue call is asked to wait this long.


class SignalSlotTransport(Transport):
    """Makes a queue for each process, with room for the `most_signals` that can be on their way to it at once."""

    can_reconnect = False

    def __init__(self, most_signals: int) -> None:
        self._queue_bytes = most_signals * SIGNAL_BYTES
        self._queues: dict[str, SharedQueue] = {}

    def endpoint(self, name: str, peers: Collection[str]) -> Endpoint:
        for new in {name, *peers} - self._queues.keys():
            self._queues[new] = SharedQueue(self._queue_bytes)
        return SignalSlotEndpoint(name, {each: self._queues[each] for each in (name, *peers)})

    def connect(self, one: str, to_one: Channel, other: str, to_other: Channel) -> None:
        pass  # Each process has had the other's queue from its start.

    def close(self) -> None:
        self._queues.clear()


class SignalSlotEndpoint(Endpoint):
    """Emits signals into its peers' queues, and reads its own. `queues` has all of them, by name."""

    def __init__(self, name: str, queues: Mapping[str, "SharedQueue"]) -> None:
        self._name = name
        self._queues = queues

    def open(self, receiver: Receiver, runner: Channel, while_blocked: Callable[[], None]) -> None:
        # signal-slot-mp connects objects within one process, so each process has a stand-in for each of its peers.
        objects = {name: _ProcessObject(name, queue) for name, queue in self._queues.items()}
        self._receiver = receiver
        self._own = objects.pop(self._name)
        for name, peer in objects.items():
            self._own.connect(name, peer.on_signal)  # A signal is named after its receiver.
            peer.connect(self._name, self._own.on_signal)
        self._call_began = math.inf
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, args=(while_blocked,), daemon=True).start()

    def send(self, peer: str, address: int, arguments: tuple[int, ...]) -> None:
        self._use_queue(self._own.emit, peer, address, arguments)

    def poll(self, seconds: float) -> None:
        loop = self._own.event_loop
        loop.default_timer.set_interval(seconds)  # The loop waits for signals until its next timer is due.
        loop.default_timer.start()
        self._use_queue(loop.process_events)
        signals = self._own.received
        self._own.received = []
        for address, arguments in signals:
            self._receiver.on_signal(address, arguments)
        self._receiver.read_commands()

    def _use_queue(self, call: Callable[..., None], *arguments: Any) -> None:
        self._call_began = time.monotonic()
        try:
            call(*arguments)
        finally:
            with self._lock:  # The lock keeps this thread from running beside `while_blocked`.
                self._call_began = math.inf

    def _watch(self, while_blocked: Callable[[], None]) -> None:
        while True:
            time.sleep(BLOCKED_SECONDS)
            with self._lock:
                if time.monotonic() - self._call_began > BLOCKED_SECONDS:
                    while_blocked()


class _ProcessObject(signal_slot.EventLoopObject):
    """A process as signal-slot-mp sees it: one object, on an event loop that reads the process's queue."""

    def __init__(self, name: str, queue: "SharedQueue") -> None:
        # In serial mode it makes no shared queue itself.
        loop = signal_slot.EventLoop(f"{name}'s loop", serial_mode=True)
        loop.signal_queue = queue
        super().__init__(loop, name)
        self.received: list[tuple[int, tuple[int, ...]]] = []

    def on_signal(self, address: int, arguments: tuple[int, ...]) -> None:
        self.received.append((address, arguments))


class SharedQueue(faster_fifo.Queue):
    """A faster-fifo queue in `SharedArrays`, since its own memory can reach only children of multiprocessing."""

    _SHARED = ("queue_obj_buffer", "shared_memory")

    def __init__(self, size: int) -> None:
        sizes = zip(self._SHARED, (QUEUE_STATE_BYTES, size), strict=True)
        self._arrays = SharedArrays({name: ((count,), np.uint8) for name, count in sizes})
        super().__init__(size)

    def __setattr__(self, name: str, value: Any) -> None:
        """Put ours in place of the memory that faster-fifo allocates, before it builds the queue there."""
        if name in self._SHARED:
            value = (ctypes.c_ubyte * len(self._arrays[name])).from_buffer(self._arrays[name].data)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(self._SHARED) | {"closed": ctypes.c_bool(False)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def put_many(self, messages: Sequence[object], *arguments: Any, **options: Any) -> None:
        try:
            super().put_many(messages, *arguments, **options)
        except Full as error:  # The library would drop the signal, and the run would hang.
            raise RunError("A queue of signals is full. Use --transport=sockets.") from error
