"""What is kept of a run as it goes: its summaries, and the checkpoints that learners are asked for."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal

from sf_core.experiment.summaries import SummaryWriter
from sf_core.training.progress import Progress
from sf_core.workers.messages import Save, SaveIfBest

log = logging.getLogger(__name__)


class Records:
    """Writes each policy's metrics to its summary writers, and asks its learner for checkpoints."""

    def __init__(
        self,
        progress: Sequence[Progress],  # this and `writers` have an item for each policy
        writers: Sequence[Sequence[SummaryWriter]],
        best_metric: str,
        send: Callable[[Save | SaveIfBest], None],
    ) -> None:
        self._progress, self._writers, self._best_metric, self._send = progress, writers, best_metric, send
        self._warned_of_metric = False

    def start(self) -> None:
        """Note the frames that training starts from, or starts again from, which need no summary."""
        self._summarized_at = [own.env_steps for own in self._progress]

    def summarize(self) -> None:
        """Write the pending points, and the current metrics of each policy that has learned since the last time."""
        for policy, progress in enumerate(self._progress):
            points, progress.points = progress.points, []
            if progress.env_steps > self._summarized_at[policy]:
                self._summarized_at[policy] = progress.env_steps
                points += [(tag, value, progress.env_steps) for tag, value in progress.scalars().items()]
            for writer in self._writers[policy]:
                writer.write(points)

    def save(self, kind: Literal["latest", "milestone"]) -> None:
        for policy in range(len(self._progress)):
            self._send(Save(policy, kind))

    def offer_scores(self) -> None:
        """Send each learner its score, so that it can save a best checkpoint."""
        for policy, progress in enumerate(self._progress):
            metric, known = self._best_metric, progress.statistics
            if (score := progress.settled_mean(metric)) is not None:
                self._send(SaveIfBest(policy, score))
            elif known and metric not in known and not self._warned_of_metric:
                self._warned_of_metric = True
                log.warning(
                    "No best checkpoint is saved: --save_best_metric=%s is not one of %s.", metric, ", ".join(known)
                )
