"""How optional features attach to the runner."""

from collections.abc import Callable, Sequence

from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId
from sf_core.workers.messages import CallEnvs, ForLearner, ShapeRewards, Updated

Send = Callable[[ForLearner | CallEnvs | ShapeRewards], None]  # `Runner.send`


class RunnerListener:
    """Hooks that the `Runner` calls, on each of its listeners in turn."""

    def on_start(self, processes: Sequence[ProcessId]) -> None:
        """Called once the processes have been launched, and can be sent commands."""

    def on_report(self, process: ProcessId, report: Report) -> bool:
        """Look at a report. Return true to keep it from the later listeners and the runner."""
        return False

    def on_update(self, report: Updated) -> None:
        """Called once the policy's `Progress` includes this update, and before the user's callback."""

    def on_tick(self) -> None:
        """Called between polls, at least ten times a second."""

    def on_replaced(self, process: ProcessId) -> None:
        """Called when one process has been replaced. A full restart makes new listeners instead."""

    def can_stop(self) -> bool:
        """Return whether the run may end now. It is asked at each tick once a budget is spent or a stop requested."""
        return True

    def on_end(self, error: BaseException | None) -> None:
        """Called when the processes have stopped, with the reason if that was a failure."""
