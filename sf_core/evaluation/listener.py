"""Evaluation during training: the learner publishes snapshots, and the runner logs what the evaluator scores."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sf_core.envs.episodes import Episode
from sf_core.evaluation.worker import Evaluated
from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId, Role
from sf_core.training.listener import RunnerListener
from sf_core.training.progress import Progress, episode_scalars
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.snapshots import Snapshots

log = logging.getLogger(__name__)

LAST_EVALUATION_SECONDS = 120.0  # an episode may never end


@dataclass(frozen=True)
class EvaluationDue(Report):
    """A learner has published a snapshot for its evaluator."""

    policy: int
    env_steps: int


class SnapshotPublisher(LearnerListener):
    """Publishes a learner's weights for its evaluator, each time that an evaluation is due."""

    def __init__(self, learner: LearnerWorker, snapshots: Snapshots, due_at_start: bool) -> None:
        self._learner, self._snapshots, self._due_at_start = learner, snapshots, due_at_start

    def on_restore(self) -> None:
        if self._due_at_start:
            self._snapshots.weights.publish(self._learner.algorithm.model, self._learner.algorithm.env_steps)

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        learner, env_steps = self._learner, self._learner.algorithm.env_steps
        if self._snapshots.due(env_steps_before, env_steps):
            with learner.timed("publishing weights"):
                self._snapshots.weights.publish(learner.algorithm.model, env_steps)
            learner.event_loop.report(EvaluationDue(learner.setup.policy, env_steps))


class EvaluationListener(RunnerListener):
    """Records each policy's evaluations, and holds up the end of a run for the last."""

    def __init__(self, progress: Sequence[Progress], due_at_start: Sequence[bool]) -> None:
        self._progress = progress
        self._scores = [
            EvaluationScores(own, f" of policy {policy}" * (len(progress) > 1)) for policy, own in enumerate(progress)
        ]
        self._last_frame_at: float | None = None
        for scores, own in itertools.compress(zip(self._scores, progress, strict=True), due_at_start):
            scores.expect(own.env_steps)

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case EvaluationDue(policy, env_steps):
                self._scores[policy].expect(env_steps)
            case Evaluated():
                self._scores[report.policy].record(report)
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
        self._last_frame_at = self._last_frame_at or time.monotonic()
        if gave_up := time.monotonic() - self._last_frame_at > LAST_EVALUATION_SECONDS:
            log.warning("The last evaluation did not end within %g s. Run `eval` for it.", LAST_EVALUATION_SECONDS)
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

    def record(self, report: Evaluated) -> None:
        if report.env_steps <= self._scored_at:
            return
        self._episodes += [episode for _, episode in report.episodes]
        if not report.complete:
            return
        names = dict.fromkeys(name for episode in self._episodes for name in episode)
        scalars: dict[str, float] = {}
        for name in names:
            scalars |= episode_scalars(f"eval/{name}", [each[name] for each in self._episodes if name in each])
        self._progress.points += [(tag, value, report.env_steps) for tag, value in scalars.items()]
        reward, count = scalars["eval/reward"], len(self._episodes)
        log.info(f"Evaluation{self._whose} at {report.env_steps:,} frames: reward {reward:.2f} over {count} episodes")

        if any(due < report.env_steps for due in self._due) and not self._warned:
            self._warned = True
            log.warning(
                "Evaluation is slower than --eval_every_env_steps, so some are skipped. Training does not wait."
            )
        self._scored_at = report.env_steps
        self._episodes, self._due = [], [due for due in self._due if due > report.env_steps]
