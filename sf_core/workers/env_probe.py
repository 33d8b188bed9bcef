"""Trying an env in a process of its own, so that no user's env is ever built, or crashes, inside the runner."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from sf_core.envs.probe import probe_env
from sf_core.envs.spec import EnvSpec
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.hosts import open_host
from sf_core.processes.resources import require_descriptors
from sf_core.processes.supervisor import supervise
from sf_core.processes.worker import Worker
from sf_core.stopping import StopSignals
from sf_core.workers.messages import Probed, Report

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0


class ProbeWorker(Worker):
    def __init__(
        self, event_loop: EventLoop, make_env: CloudpickledEnvFactory, rescale_actions: bool, device: str
    ) -> None:
        super().__init__(event_loop)
        self._make_env, self._rescale_actions, self._device = make_env, rescale_actions, device

    def start(self) -> Iterator[str]:
        yield "trying the env"
        self.event_loop.report(Probed(probe_env(self._make_env, self._rescale_actions, self._device)))


@dataclass(frozen=True)
class EnvProbe:
    rescale_actions: bool
    serial: bool
    silence_limit: float
    signals: StopSignals
    device: str

    def spec_of(self, make_env: CloudpickledEnvFactory) -> EnvSpec:
        specs: list[EnvSpec] = []
        began = told_at = time.monotonic()

        def handle(name: str, report: Report) -> None:
            if isinstance(report, Probed):
                specs.append(report.spec)

        def tick() -> bool:
            nonlocal told_at
            if not specs and time.monotonic() - told_at > PROGRESS_SECONDS:
                told_at = time.monotonic()
                log.info("starting env probe: trying the env, %.0f s so far", told_at - began)
            return bool(specs)

        require_descriptors(1)
        event_loop = ProbeWorker(EventLoop("env probe"), make_env, self.rescale_actions, self.device).event_loop
        supervise(open_host([event_loop], self.serial, self.silence_limit), self.signals, handle, tick)
        self.signals.interrupt_if_received()
        return specs[0]
