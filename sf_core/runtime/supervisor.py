"""Watching a host until its work is done, a process fails or the user says stop; then ending it in good order."""

import logging
import time
from collections.abc import Callable

from sf_core.errors import RunError, UsageError
from sf_core.runtime.hosts import Host, Reports
from sf_core.runtime.messages import Failed, Logged, Report
from sf_core.runtime.station import describe_failure
from sf_core.runtime.wiring import LEARNER
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)

WORKER_STOP_SECONDS = 4.0
LEARNER_STOP_SECONDS_AFTER_FAILURE = 7.0  # otherwise it may finish its update, however long, and save


def supervise(
    host: Host, signals: StopSignals, handle: Callable[[str, Report], None], tick: Callable[[], bool]
) -> None:
    """The runner's event loop. `tick` runs between polls and returns whether the work is done.

    Raises the first failure, after everything has stopped.
    """
    failures: list[tuple[str, Failed]] = []

    def dispatch(reports: Reports) -> None:
        for name, report in reports:
            match report:
                case Logged(level, text):
                    log.log(level, text)
                case Failed():
                    failures.append((name, report))
                case _:
                    try:
                        handle(name, report)
                    except Exception as error:  # a callback's, perhaps while the others are stopping
                        failures.append(("runner", describe_failure(error)))

    def may_wait(name: str) -> bool:
        waited = time.monotonic() - stop_began
        if name == LEARNER:
            return not failures or waited < LEARNER_STOP_SECONDS_AFTER_FAILURE
        return waited < WORKER_STOP_SECONDS

    try:
        try:
            while not failures and signals.received is None:
                dispatch(host.poll())
                if tick():
                    break
            if signals.received is not None:
                log.info("Stopping on %s. Ctrl-C now exits without saving.", signals.received.name)
        except Exception as error:  # the runner's own, such as a full disk: the learner can still save
            failures.append(("runner", describe_failure(error)))
        stop_began = time.monotonic()
        dispatch(host.stop(may_wait))
    finally:
        host.close()

    for name, failure in failures[:1]:
        raise UsageError(failure.cause) if failure.is_usage_error else RunError(f"The {name} {failure.cause}")
