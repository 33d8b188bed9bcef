"""Evaluation during training.

The learner publishes snapshots of its weights, and saves the one that scores best. The runner logs the evaluator's
scores, and tells the learner of them."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sf_core.envs.infos import SUCCESS, Episode, by_statistic
from sf_core.envs.registry import GYMNASIUM, family_of
from sf_core.envs.spec import EnvSpec, check_meanings
from sf_core.errors import UsageError
from sf_core.evaluation.players import env_to_play
from sf_core.evaluation.worker import Evaluated, EvaluationSetup, wire_evaluation
from sf_core.files import leaves_of
from sf_core.learning.algorithm import UpdateStats
from sf_core.learning.weights import SharedWeights
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.messages import ProcessId, Report, Role
from sf_core.results import score_text
from sf_core.settings.loading import Settings
from sf_core.storage.checkpoint_format import Checkpoint
from sf_core.storage.summaries import read_curve
from sf_core.training.job import Job, UserCode
from sf_core.training.progress import Progress, episode_scalars
from sf_core.training.runner import RunnerListener, Send, warn_of_unknown_metric
from sf_core.training.wiring import Feature, Wiring
from sf_core.workers.env_probe import EnvProbe
from sf_core.workers.learner import LearnerListener, LearnerWorker, Snapshots
from sf_core.workers.messages import ForLearner, ModelFactory

log = logging.getLogger(__name__)


# The evaluator takes the newest snapshot, and the news of that takes a moment, in which a small model makes many more.
FEWEST_KEPT = 4
MOST_KEPT = 256
KEPT_BYTES = 48_000_000
EVALUATION_ENVS = 4

# The run waits this long for another episode of its last evaluation, since one may never end.
LAST_EVALUATION_SECONDS = 120.0


class PeriodicEvaluation(Feature):
    """Gives each policy an evaluator. Creating it tries the evaluation env, and refuses one that does not fit."""

    def __init__(self, settings: Settings, code: UserCode, trained: ModelFactory, env_probe: EnvProbe) -> None:
        config = settings.config
        env = code.eval_env or config.evaluation.eval_env or code.env or config.run.env
        is_users_other_env = bool(config.evaluation.eval_env) and family_of(config.evaluation.eval_env) is GYMNASIUM

        def factory(options: Any) -> CloudpickledEnvFactory:
            return CloudpickledEnvFactory(settings.env_factory(env, options))

        def probe(options: Any) -> EnvSpec:
            return env_probe.spec_of(factory(options), counts_copies=is_users_other_env)

        spec, options = env_to_play(probe, settings.evaluation_env_options())
        whole = spec.kinds[0].with_keys_of(trained.spec, config.model.critic_obs_keys)
        if len(spec.kinds) > 1 or not whole.fits(trained.spec):
            raise UsageError(
                f"The evaluation env has {spec}, but the agent has {trained.spec}. Choose another --eval_env."
            )
        check_meanings(trained.spec, whole)
        self._setup = EvaluationSetup(
            make_env=factory(options),
            spec=spec,
            deterministic=config.evaluation.eval_deterministic,
            env_device=env_probe.device,
            models=[ModelFactory(whole, trained.config, trained.custom)],
        )

    def attach(self, wiring: Wiring) -> None:
        job = wiring.job
        for policy, learner in enumerate(wiring.learners):
            weights = SharedWeights(job.policies[policy].learner_model.template)
            wire_evaluation(
                self._setup,
                [weights],
                episodes=job.config.evaluation.eval_episodes,
                workers=1,
                most_envs=1 if self._setup.spec.has_one_copy or self._setup.spec.is_simulator else EVALUATION_ENVS,
                seed=job.seed,
                event_loop=wiring.event_loop,
                policy=policy,
                first_worker=job.layout.num_workers + policy,
                first_env=job.all_agents + policy * EVALUATION_ENVS,  # Each copy in a vector env has its own index.
            )
            snapshots = Snapshots(weights, job.config.evaluation.eval_every_env_steps)
            learner.listeners.append(SnapshotPublisher(learner, snapshots, _due_at_start(job)[policy]))

    def listeners(self, job: Job, progress: Sequence[Progress], send: Send) -> list[RunnerListener]:
        return [EvaluationListener(progress, _due_at_start(job), job.config.saving.save_best_metric, send)]

    def has_work_left(self, job: Job) -> bool:
        """Return whether a policy lacks its last evaluation."""
        if job.rank.size > 1:
            return False
        for policy in job.policies:
            points = read_curve(policy.folder.summaries, "eval/reward")
            if not points or points[-1].env_steps < policy.start.env_steps:
                return True
        return False


def _due_at_start(job: Job) -> list[bool]:
    """Return whether each policy starts at its last frame, so that its last evaluation may have been cut short."""
    return [policy.start.env_steps >= job.config.run.train_for_env_steps for policy in job.policies]


@dataclass(frozen=True)
class EvaluationDue(Report):
    """A learner has published a snapshot for its evaluator."""

    policy: int
    env_steps: int


@dataclass(frozen=True)
class KeepSnapshot(ForLearner):
    """The evaluator has begun to play this snapshot."""

    env_steps: int


@dataclass(frozen=True)
class SaveSnapshotIfBest(ForLearner):
    """Write this snapshot as a checkpoint, if its score is the best so far."""

    env_steps: int
    score: float


class SnapshotPublisher(LearnerListener):
    """Publishes a learner's weights each time that an evaluation is due, and at the last frame.

    Training goes on while a snapshot is played, so its whole checkpoint is kept in memory until its score arrives.
    """

    def __init__(self, learner: LearnerWorker, snapshots: Snapshots, due_at_start: bool) -> None:
        self._learner = learner
        self._snapshots = snapshots
        self._due_at_start = due_at_start
        self._unscored: dict[int, Checkpoint] = {}
        self._being_played = -1

    def on_restore(self) -> None:
        if self._due_at_start:
            self._publish()

    def after_update(self, env_steps_before: int, stats: UpdateStats | None) -> None:
        learner = self._learner
        env_steps = self._learner.algorithm.env_steps
        if self._snapshots.due(env_steps_before, env_steps) or env_steps >= learner.setup.env_step_budget:
            with learner.timed("publishing weights"):
                self._publish()
            learner.event_loop.report(EvaluationDue(learner.setup.policy, env_steps))

    def on_command(self, command: ForLearner) -> None:
        learner = self._learner
        match command:
            case KeepSnapshot(_, env_steps):
                self._being_played = env_steps
                self._unscored = {frames: each for frames, each in self._unscored.items() if frames >= env_steps}
            case SaveSnapshotIfBest(_, env_steps, score) if snapshot := self._unscored.pop(env_steps, None):
                learner.checkpointer.save_snapshot_if_best(learner.algorithm, snapshot, score)

    def _publish(self) -> None:
        algorithm = self._learner.algorithm
        packed = self._learner.checkpointer.pack(algorithm)
        self._unscored[algorithm.env_steps] = packed
        fitting = KEPT_BYTES // sum(getattr(each, "nbytes", 0) for each in leaves_of(packed))
        kept = {self._being_played, *list(self._unscored)[-min(max(fitting, FEWEST_KEPT), MOST_KEPT) :]}
        self._unscored = {env_steps: each for env_steps, each in self._unscored.items() if env_steps in kept}
        self._snapshots.weights.publish(algorithm.model, algorithm.env_steps)


class EvaluationListener(RunnerListener):
    """Records each policy's evaluations, and holds up the end of a run for the last."""

    def __init__(
        self, progress: Sequence[Progress], due_at_start: Sequence[bool], best_metric: str, send: Send
    ) -> None:
        self._progress = progress
        self._best_metric = best_metric
        self._send = send
        self._scores = [
            EvaluationScores(each, f" of policy {policy}" if len(progress) > 1 else "")
            for policy, each in enumerate(progress)
        ]
        self._waiting_since: float | None = None
        for scores, each in itertools.compress(zip(self._scores, progress, strict=True), due_at_start):
            scores.expect(each.env_steps)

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
                elif self._best_metric != SUCCESS:  # An env may report only its successes.
                    warn_of_unknown_metric(self._best_metric, means)
        return False

    def on_replaced(self, process: ProcessId) -> None:
        if process.role is Role.EVALUATOR:
            self._scores[process.index or 0].start_again()

    def can_stop(self) -> bool:
        """Wait only at the last frame, where a learner stops by itself. A time limit or a callback does not wait."""
        if any(each.stop_requested or not each.step_budget_spent for each in self._progress):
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
        self._progress = progress
        self._whose = whose
        self._due: list[int] = []  # These are the frames of the snapshots that have no score yet.
        self._episodes: list[Episode] = []
        self._scored_at = -1
        self._warned = False

    @property
    def pending(self) -> bool:
        return bool(self._due)

    def expect(self, env_steps: int) -> None:
        if env_steps > self._scored_at:  # A quick score can overtake its announcement.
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
        statistics = by_statistic(self._episodes)
        scalars: dict[str, float] = {}
        for name, values in statistics.items():
            scalars |= episode_scalars(f"eval/{name}", values)
        means = {name: scalars[f"eval/{name}"] for name in statistics}
        self._progress.evaluation = scalars
        self._progress.points += [(tag, value, report.env_steps) for tag, value in scalars.items()]
        score = f"reward {score_text(means['reward'])}" + (
            f" and success rate {means[SUCCESS]:.0%}" if SUCCESS in means else ""
        )
        log.info(f"Evaluation{self._whose} at {report.env_steps:,} frames: {score} over {len(self._episodes)} episodes")

        if any(due < report.env_steps for due in self._due) and not self._warned:
            self._warned = True
            log.warning(
                "Evaluation is slower than --eval_every_env_steps, so some are skipped. Training does not wait."
            )
        self._scored_at = report.env_steps
        self._episodes = []
        self._due = [due for due in self._due if due > report.env_steps]
        return means
