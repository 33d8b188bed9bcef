"""The runner's side of evaluation during training: it logs the evaluator's scores, and tells the learner of them."""

import itertools
import logging
import time
from collections.abc import Sequence

from sf_core.envs.episodes import SUCCESS, Episode, by_statistic
from sf_core.evaluation.publisher import EvaluationDue, KeepSnapshot, SaveSnapshotIfBest
from sf_core.evaluation.worker import Evaluated
from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId, Role
from sf_core.training.listener import RunnerListener, Send
from sf_core.training.progress import Progress, episode_scalars
from sf_core.training.records import warn_of_unknown_metric

log = logging.getLogger(__name__)

LAST_EVALUATION_SECONDS = 120.0  # without a new episode, since one may never end


class EvaluationListener(RunnerListener):
    """Records each policy's evaluations, and holds up the end of a run for the last."""

    def __init__(
        self, progress: Sequence[Progress], due_at_start: Sequence[bool], best_metric: str, send: Send
    ) -> None:
        self._progress, self._best_metric, self._send = progress, best_metric, send
        self._scores = [
            EvaluationScores(own, f" of policy {policy}" * (len(progress) > 1)) for policy, own in enumerate(progress)
        ]
        self._waiting_since: float | None = None
        for scores, own in itertools.compress(zip(self._scores, progress, strict=True), due_at_start):
            scores.expect(own.env_steps)

    def on_report(self, process: ProcessId, report: Report) -> bool:
        if isinstance(report, Evaluated):
            self._waiting_since = None
        match report:
            case EvaluationDue(policy, env_steps):
                self._scores[policy].expect(env_steps)
            case Evaluated(env_steps, [], False, policy):
                self._send(KeepSnapshot(policy, env_steps))
            case Evaluated(env_steps, _, _, policy) if means := self._scores[policy].record(report):
                if self._best_metric in means:
                    self._send(SaveSnapshotIfBest(policy, env_steps, means[self._best_metric]))
                elif self._best_metric != SUCCESS:  # an env may report only its successes
                    warn_of_unknown_metric(self._best_metric, means)
        return False

    def on_replaced(self, process: ProcessId) -> None:
        if process.role is Role.EVALUATOR:
            self._scores[process.index or 0].start_again()

    def can_stop(self) -> bool:
        """Wait only at the last frame, where a learner stops by itself. A time limit or a callback does not wait."""
        if any(own.stop_requested or not own.step_budget_spent for own in self._progress):
            return True
        if not any(scores.pending for scores in self._scores):
            return True
        self._waiting_since = self._waiting_since or time.monotonic()
        if gave_up := time.monotonic() - self._waiting_since > LAST_EVALUATION_SECONDS:
            log.warning(
                "No episode of the last evaluation ended within %g s. Run `eval` for it.", LAST_EVALUATION_SECONDS
            )
        return gave_up


class EvaluationScores:
    """Gathers one policy's evaluation episodes, and turns each complete evaluation into eval/* points."""

    def __init__(self, progress: Progress, whose: str = "") -> None:
        self._progress, self._whose = progress, whose
        self._due: list[int] = []  # the frames of the snapshots that have no score yet
        self._episodes: list[Episode] = []
        self._scored_at = -1
        self._warned = False

    @property
    def pending(self) -> bool:
        return bool(self._due)

    def expect(self, env_steps: int) -> None:
        if env_steps > self._scored_at:  # a quick score can overtake its announcement
            self._due.append(env_steps)

    def start_again(self) -> None:
        """Drop the episodes so far, since a new evaluator plays the newest snapshot from the start."""
        self._episodes = []

    def record(self, report: Evaluated) -> dict[str, float]:
        """Add a report's episodes. If it completes an evaluation, return the mean of each statistic."""
        if report.env_steps <= self._scored_at:
            return {}
        self._episodes += [episode for _, episode in report.episodes]
        if not report.complete:
            return {}
        statistics, scalars = by_statistic(self._episodes), dict[str, float]()
        for name, values in statistics.items():
            scalars |= episode_scalars(f"eval/{name}", values)
        means = {name: scalars[f"eval/{name}"] for name in statistics}
        self._progress.evaluation = scalars
        self._progress.points += [(tag, value, report.env_steps) for tag, value in scalars.items()]
        score = f"reward {means['reward']:.2f}" + (
            f" and success rate {means[SUCCESS]:.0%}" if SUCCESS in means else ""
        )
        log.info(f"Evaluation{self._whose} at {report.env_steps:,} frames: {score} over {len(self._episodes)} episodes")

        if any(due < report.env_steps for due in self._due) and not self._warned:
            self._warned = True
            log.warning(
                "Evaluation is slower than --eval_every_env_steps, so some are skipped. Training does not wait."
            )
        self._scored_at = report.env_steps
        self._episodes, self._due = [], [due for due in self._due if due > report.env_steps]
        return means
