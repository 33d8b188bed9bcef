"""Trying an env in a process of its own, so that no user's env is ever built, or crashes, inside the runner."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from sf_core.envs.probe import probe_env
from sf_core.envs.spec import EnvSpec
from sf_core.processes.cloudpickled import PortableFactory
from sf_core.processes.event_loop import Station
from sf_core.processes.hosts import open_host
from sf_core.processes.resources import require_descriptors
from sf_core.processes.supervisor import supervise
from sf_core.processes.worker import Component
from sf_core.stopping import StopSignals
from sf_core.workers.messages import Probed, Report

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0


class ProbeComponent(Component):
    def __init__(self, station: Station, make_env: PortableFactory, rescale_actions: bool, device: str) -> None:
        super().__init__(station)
        self._make_env, self._rescale_actions, self._device = make_env, rescale_actions, device

    def start(self) -> Iterator[str]:
        yield "trying the env"
        self.station.report(Probed(probe_env(self._make_env, self._rescale_actions, self._device)))


@dataclass(frozen=True)
class Prober:
    rescale_actions: bool
    serial: bool
    silence_limit: float
    signals: StopSignals
    device: str

    def spec_of(self, make_env: PortableFactory) -> EnvSpec:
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
        station = ProbeComponent(Station("env probe"), make_env, self.rescale_actions, self.device).station
        supervise(open_host([station], self.serial, self.silence_limit), self.signals, handle, tick)
        self.signals.interrupt_if_received()
        return specs[0]
