"""What is kept of a run as it goes: its summaries, and the checkpoints that learners are asked for."""

import contextlib
import json
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from sf_core.envs.episodes import Episode
from sf_core.errors import RunError, UsageError
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.settings_files import read_settings_file, write_settings_file
from sf_core.experiment.summaries import SummaryWriter
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.workers.messages import Save, SaveIfBest

log = logging.getLogger(__name__)

POINTS = 100  # that a curve has by default
MOST_BATCHES_PER_POINT = 10


def summary_period(job: Job) -> int:
    """Return the frames between two points of the curves, or 0 if frames do not decide. Every seed has the same."""
    config = job.config
    if config.saving.summary_every_env_steps is not None:
        return config.saving.summary_every_env_steps
    batch = job.batch.samples * job.rank.size * job.frames_per_step
    return batch * min(math.ceil(config.run.train_for_env_steps / POINTS / batch), MOST_BATCHES_PER_POINT)


class Records:
    """Writes each policy's metrics to its summary writers, and asks its learner for checkpoints."""

    def __init__(
        self,
        job: Job,
        progress: Sequence[Progress],  # this and `writers` have an item for each policy
        writers: Sequence[Sequence[SummaryWriter]],
        send: Callable[[Save | SaveIfBest], None],
    ) -> None:
        self._progress, self._writers, self._send = progress, writers, send
        self._folder_of = job.folder_of
        self._period, self._best_metric = summary_period(job), job.config.saving.save_best_metric
        self._evaluation_chooses_best = job.config.evaluation.eval_every_env_steps > 0
        self._warned_of_metric = False

    def start(self) -> None:
        """Note the frames that training starts from, or starts again from, which need no summary."""
        self._summarized_at = [own.env_steps for own in self._progress]

    def after_update(self, policy: int) -> None:
        """Write a policy's metrics at the multiple of the period that it has just passed, if any."""
        progress = self._progress[policy]
        if self._period and not progress.step_budget_spent:  # the last point waits for the last episodes
            self._write_metrics(policy, progress.env_steps // self._period * self._period)

    def summarize(self) -> None:
        """Write the current metrics of each policy that has learned since the last time."""
        for policy, progress in enumerate(self._progress):
            self._write_metrics(policy, progress.env_steps)
        self.write_pending()

    def write_pending(self) -> None:
        """Write the points that wait in each policy's `Progress`."""
        for progress, writers in zip(self._progress, self._writers, strict=True):
            points, progress.points = progress.points, []
            for writer in writers if points else ():
                writer.write(points)

    def _write_metrics(self, policy: int, env_steps: int) -> None:
        if env_steps > self._summarized_at[policy] and self._writers[policy]:
            self._summarized_at[policy], progress = env_steps, self._progress[policy]
            progress.points += [(tag, value, env_steps) for tag, value in progress.scalars().items()]
            self.write_pending()

    def save(self, kind: Literal["latest", "milestone"]) -> None:
        for policy in range(len(self._progress)):
            self._send(Save(policy, kind))
        self.save_episodes()

    def offer_scores(self) -> None:
        """Send each learner its training score, so that it can save a best checkpoint, unless evaluation decides."""
        for policy, progress in enumerate(() if self._evaluation_chooses_best else self._progress):
            metric, known = self._best_metric, progress.statistics
            if (score := progress.settled_mean(metric)) is not None:
                self._send(SaveIfBest(policy, score))
            elif known and metric not in known and not self._warned_of_metric:
                self._warned_of_metric = True
                warn_of_unknown_metric(metric, known)

    def save_episodes(self) -> None:
        """Keep each policy's latest episodes, so that its scores carry on after a resume. Losing them costs little."""
        for policy, progress in enumerate(self._progress):
            with contextlib.suppress(RunError, UsageError):
                folder = self._folder_of(policy)
                if self._writers[policy] and progress.recent_episodes and folder.summaries.is_dir():
                    write_settings_file(folder.episodes, {"episodes": list(progress.recent_episodes)})


def saved_episodes(folder: RunFolder) -> list[Episode]:
    """Read what `Records.save_episodes` kept, or nothing if it is missing or malformed."""
    with contextlib.suppress(UsageError, AttributeError, LookupError, TypeError, ValueError, OverflowError):
        saved = read_settings_file(folder.episodes, json.loads)["episodes"] if folder.episodes.is_file() else []
        episodes = [{name: float(each[name]) for name in ("reward", "len", *each)} for each in saved]
        return episodes if all(math.isfinite(value) for each in episodes for value in each.values()) else []
    return []


def warn_of_unknown_metric(metric: str, known: Collection[str]) -> None:
    log.warning(
        f"No best checkpoint is saved: --save_best_metric={metric} is not one of {', '.join(known)}. "
        "An env reports a statistic of its own in info['episode_extra_stats']."
    )
