"""Watching a host until its work is done, a fault is beyond repair or the user says stop; then ending it in order."""

import logging
import time
from collections import deque
from collections.abc import Callable

from sf_core.errors import RunError, UsageError
from sf_core.processes.hosts import Host, Reports
from sf_core.processes.messages import Failed, Logged, ProcessId, Report, Role, describe_failure
from sf_core.stopping import SecondInterrupt, StopSignals

log = logging.getLogger(__name__)


WORKER_STOP_SECONDS = 4.0  # The learner is waited for as long as its heartbeat goes on.


class TooManyFaults(RunError):
    """The allowance of restarts is spent."""


class RestartRun(Exception):
    """A fault needs every process to be replaced. They are stopped in good order first, so that learners can save."""


class Restarts:
    """Counts faults, and allows `most` of them within any `window` seconds."""

    def __init__(self, most: int, window: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._most = most
        self._window = window
        self._clock = clock
        self._recent: deque[tuple[float, str]] = deque()

    def spend(self, fault: str) -> None:
        """Log a fault that the run will recover from, or raise it if there have been too many."""
        now = self._clock()
        while self._recent and self._recent[0][0] <= now - self._window:
            self._recent.popleft()
        earlier = [each for _, each in self._recent]
        if len(earlier) >= self._most:
            raise TooManyFaults(self._describe_the_end(earlier, fault))
        self._recent.append((now, fault))
        headline, _, details = fault.partition("\n")
        if details and any(each.endswith(details) for each in earlier):
            fault = f"{headline} {details.splitlines()[-1].strip()} (as before)"
        log.warning("Restart %d of %d: %s", len(self._recent), self._most, fault)

    def _describe_the_end(self, earlier: list[str], fault: str) -> str:
        if not earlier:
            return fault
        first = earlier[0]
        last = "" if first.splitlines()[-1] == fault.splitlines()[-1] else f" The last:\n{fault}"
        return (
            f"{first}\nThat was the first of {len(earlier) + 1} faults within {self._window:g} s, and "
            f"--max_restarts is {self._most}.{last}"
        )


def supervise(
    host: Host,
    signals: StopSignals,
    handle: Callable[[ProcessId, Report], None],
    tick: Callable[[], bool],
    recover: Callable[[ProcessId, Failed], bool] = lambda process, failure: False,
) -> None:
    """The runner's main loop. `handle` gets each report, and `tick` runs between polls and returns whether to stop.

    Once everything has stopped, it raises the first failure that `recover` declined, or else the `RestartRun` that
    `recover` raised.
    """
    errors: list[BaseException] = []
    is_stopping = False

    def dispatch(reports: Reports) -> None:
        for process, report in reports:
            try:
                if isinstance(report, Logged):
                    log.log(report.level, report.text)
                elif isinstance(report, Failed):
                    note_failure(process, report)
                else:
                    handle(process, report)
            except SecondInterrupt:
                raise
            except BaseException as error:  # It may be a callback's, raised while the others are stopping.
                errors.append(_own(error))

    def note_failure(process: ProcessId, failure: Failed) -> None:
        if not (errors or signals.received or is_stopping):
            try:
                if not recover(process, failure):
                    errors.append(_as_error(process, failure))
            except TooManyFaults as end:
                errors.append(_caused(RunError(str(end)), failure.exception.received()))
        elif _ends_the_run(process, failure, restarting=any(isinstance(each, RestartRun) for each in errors)):
            errors.append(_as_error(process, failure))
        else:  # Nothing is lost, and a signal to the whole job kills simulators too.
            quiet = errors or signals.received or failure.kind == "signal"
            log.log(logging.DEBUG if quiet else logging.WARNING, "While stopping, the %s %s", process, failure.cause)

    try:
        try:
            while not errors and signals.received is None:
                dispatch(host.poll())
                if tick():
                    break
            if signals.received is not None:
                log.info("Stopping on %s. Ctrl-C now exits without saving.", signals.received.name)
        except Exception as error:  # The learner can still save.
            errors.append(_own(error))
        is_stopping = True
        dispatch(host.stop(WORKER_STOP_SECONDS))
    finally:
        host.close()
    if errors:
        raise next((error for error in errors if not isinstance(error, RestartRun)), errors[0])


def _ends_the_run(process: ProcessId, failure: Failed, restarting: bool) -> bool:
    """Whether a failure during a stop is an error. A restart copes with a learner that dies before it has saved."""
    loses_work = process.role is Role.LEARNER and (
        failure.kind == "error" or (failure.kind == "crash" and not restarting)
    )
    return loses_work or failure.kind in ("usage", "final")


def _as_error(process: ProcessId | str, failure: Failed, exception: Exception | None = None) -> Exception:
    if failure.kind == "usage":
        return UsageError(failure.cause)
    return _caused(RunError(f"The {process} {failure.cause}"), exception or failure.exception.received())


def _caused(error: RunError, cause: BaseException | None) -> RunError:
    error.__cause__ = cause
    return error


def _own(error: BaseException) -> BaseException:
    """Return what to raise for an exception in the runner's own process."""
    if isinstance(error, RestartRun) or not isinstance(error, Exception):  # A callback may call sys.exit, for example.
        return error
    return _as_error("runner", describe_failure(error), error)
