"""Trying an env in a process of its own, so that no user's env is ever built, or crashes, inside the runner."""

import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sf_core.config.sections import ModelConfig
from sf_core.envs.probe import probe_env
from sf_core.envs.seeds import seed_global_generators
from sf_core.envs.spec import EnvSpec
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.event_loop import EventLoop, Loop, Timer, Worker
from sf_core.processes.hosts import open_host
from sf_core.processes.machine import require_descriptors
from sf_core.processes.messages import ProcessId, Report, Role
from sf_core.processes.supervisor import supervise
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0


@dataclass(frozen=True)
class Probed(Report):
    spec: EnvSpec
    imports_jax: bool


class ProbeWorker(Worker):
    """Builds one env, steps it and reports its spec."""

    def __init__(self, event_loop: Loop, probe: Callable[[], EnvSpec]) -> None:
        super().__init__(event_loop)
        self._probe = probe

    def start(self) -> Iterator[str]:
        yield "trying the env"
        seed_global_generators(0)  # This makes its signature the same in every run.
        self.event_loop.report(Probed(self._probe(), "jax" in sys.modules))


@dataclass(frozen=True)
class EnvProbe:
    """Finds the specs of envs, each in a process of its own unless `serial`."""

    config: ModelConfig
    serial: bool
    silence_limit: float
    signals: StopSignals
    device: str
    found: list[Probed] = field(default_factory=list)

    def spec_of(self, make_env: CloudpickledEnvFactory, counts_copies: bool = False) -> EnvSpec:
        """Return what `probe_env` does."""
        specs: list[EnvSpec] = []
        began = time.monotonic()

        def handle(process: ProcessId, report: Report) -> None:
            if isinstance(report, Probed):
                specs.append(report.spec)
                self.found.append(report)

        def log_progress() -> None:
            log.info("starting env probe: trying the env, %.0f s so far", time.monotonic() - began)

        timer = Timer(PROGRESS_SECONDS, log_progress)

        def tick() -> bool:
            if not specs:
                timer.tick()
            return bool(specs)

        require_descriptors(1)
        probe = functools.partial(probe_env, make_env, self.config, self.device, counts_copies)
        ProbeWorker(event_loop := EventLoop(ProcessId(Role.ENV_PROBE)), probe)
        supervise(open_host([event_loop], self.serial, self.silence_limit), self.signals, handle, tick)
        self.signals.interrupt_if_received()
        return specs[0]
