"""Sharing CPUs between rollout workers and a learner that needs a fraction of one more, or one fewer.

During an update, one worker stands aside if there is no other CPU for the learner, and the learner adds a thread for
each worker that has run out of free buffers. So no CPU idles, and none is torn between two busy processes.
"""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sf_core.sampling.shared_arrays import SharedArrays

SHORTEST_SHARED_STEP = 0.01  # An optimiser step of fewer seconds is mostly overhead, which threads do not divide.
NOBODY = -1
CROWDED_SHARE = 0.75
WINDOW_SECONDS = 0.25  # A thread that runs for less than that share of a window is sharing its CPU.
CROWDED_SECONDS = 3.0  # The sharing is then taken to last this long.


class Crowding:
    """Detects that another program shares this thread's CPU.

    Threads wait for each other at every operation, so two are then several times slower than one.
    """

    def __init__(self) -> None:
        self._passed = 0.0
        self._ran = 0.0
        self._until = 0.0

    def resume(self) -> None:
        """Start measuring again, leaving out the time since `is_crowded` was last called."""
        self._asked_at = time.perf_counter(), time.thread_time()

    def is_crowded(self) -> bool:
        before = self._asked_at
        self.resume()
        now, ran = self._asked_at
        self._passed = self._passed + now - before[0]
        self._ran = self._ran + ran - before[1]
        if self._passed > WINDOW_SECONDS:
            if self._ran < CROWDED_SHARE * self._passed:
                self._until = now + CROWDED_SECONDS
            self._passed = 0.0
            self._ran = 0.0
        return now < self._until


class CpuBalance:
    """The flags in shared memory that arrange this. Each has one writer, and a stale one costs only speed."""

    def __init__(self, workers: int, fewest_threads: int, most_threads: int, may_grow: bool = True) -> None:
        self._flags = SharedArrays({"has_work": ((workers,), np.bool_), "yielding": ((1,), np.int64)})
        self._flags["yielding"][0] = NOBODY
        self._workers = workers
        self._fewest = fewest_threads
        self._most = most_threads
        self._may_grow = may_grow  # The number of threads changes how sums are rounded.
        self._updates = 0
        self._crowding = Crowding()

    def note(self, worker: int, has_work: bool) -> None:
        self._flags["has_work"][worker] = has_work

    def must_pause(self, worker: int) -> bool:
        return self._flags["yielding"][0] == worker and self._spare_cpus() < self._fewest

    @contextlib.contextmanager
    def updating(self, seconds_per_step: float) -> Iterator[None]:
        """Give the learner the CPUs that sampling can spare, for the length of an update."""
        if self._most == self._fewest or seconds_per_step < SHORTEST_SHARED_STEP:
            yield
            return
        self._updates += 1
        # The workers yield in turn, so that all envs give as many samples.
        self._flags["yielding"][0] = self._updates % self._workers
        self._crowding.resume()
        try:
            # Autograd calls these at each tensor that it stores or fetches: all through both passes, in any model.
            hooks = torch.autograd.graph.saved_tensors_hooks(self._rebalanced, self._rebalanced)
            with hooks if self._may_grow else contextlib.nullcontext():
                yield
        finally:
            self._flags["yielding"][0] = NOBODY
            torch.set_num_threads(self._fewest)

    def _spare_cpus(self) -> int:
        return self._most - int(np.count_nonzero(self._flags["has_work"]))

    def _rebalanced(self, tensor: Tensor) -> Tensor:
        threads = self._fewest if self._crowding.is_crowded() else max(self._fewest, self._spare_cpus())
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return tensor.detach()
