"""How a population attaches to a run, and population-based training (PBT).

In PBT, the runner reviews each policy, and the learners carry out its decisions.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from sf_core.envs.infos import SUCCESS
from sf_core.envs.seeds import derive_seeds
from sf_core.errors import UsageError
from sf_core.learning.multi_agent_batcher import MultiAgentBatcher
from sf_core.population.rules import (
    SHAPING,
    Hyperparameters,
    hyperparameters_at_start,
    initial_hyperparameters,
    numbers_in,
    review,
    rule_of,
)
from sf_core.population.self_play import OpponentPool, RatingRecorder, Ratings
from sf_core.processes.messages import ProcessId, Report
from sf_core.storage.checkpoints import CheckpointStore, open_checkpoint
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener, Send
from sf_core.training.wiring import Feature, Wiring
from sf_core.workers.learner import LearnerListener, LearnerWorker, Snapshots
from sf_core.workers.messages import ForLearner, ShapeRewards, Updated

log = logging.getLogger(__name__)


TUNING_KEY = "tuning"  # A checkpoint stores the hyperparameters under this key.
LONGEST_PERIOD = 5_000_000  # frames
LONGEST_POOL_PERIOD = 1_000_000  # frames


class Population(Feature):
    """PBT, self-play and ratings, for a run with several policies, frozen opponents or stored hyperparameters."""

    def attach(self, wiring: Wiring) -> None:
        config = wiring.job.config
        period = config.run.period(config.policies.self_play_period_env_steps, LONGEST_POOL_PERIOD)
        for policy, learner in enumerate(wiring.learners):
            learner.listeners += [RatingRecorder(learner), PbtLearner(learner)]
            if wiring.pools:
                learner.listeners.append(OpponentPool(learner, Snapshots(wiring.pools[policy], period)))

    def listeners(self, job: Job, progress: Sequence[Progress], send: Send) -> list[RunnerListener]:
        ratings = Ratings(job, progress, send)
        return [ratings, PBT(job, progress, ratings, send)]


def with_first_hyperparameters(job: Job, changed: Collection[str]) -> Job:
    """Give each policy the hyperparameters that it starts with. A resume has `changed` some flags."""
    policies = []
    for index, policy in enumerate(job.policies):
        # Policy 0 begins with the flags' own values, and each other new policy with a mutation.
        seed = derive_seeds(job.seed, 0, "first mutation", index + 1)[index] if index else None
        state = dict(policy.start.feature_state)
        shaping = policy.format.spec.reward_shaping
        state[TUNING_KEY] = hyperparameters_at_start(job.config, shaping, state[TUNING_KEY] or None, changed, seed)
        policies.append(replace(policy, start=replace(policy.start, feature_state=state)))
    return replace(job, policies=policies)


@dataclass(frozen=True)
class ExportWeights(ForLearner):
    """Write a checkpoint for another policy to take."""

    recipient: int


@dataclass(frozen=True)
class WeightsExported(Report):
    """The answer to `ExportWeights`."""

    recipient: int


@dataclass(frozen=True)
class SetHyperparameters(ForLearner):
    """Train with these hyperparameters from now on."""

    hyperparameters: Hyperparameters
    imports_weights: bool  # If so, it first takes the checkpoint that was exported for this policy.


class PbtLearner(LearnerListener):
    """Carries out PBT's commands."""

    def __init__(self, learner: LearnerWorker) -> None:
        self._learner = learner
        self._checkpointer = learner.checkpointer

    def on_restore(self) -> None:
        self._learner.algorithm.set_hyperparameters(self._checkpointer.feature_state[TUNING_KEY])

    def on_command(self, command: ForLearner) -> None:
        match command:
            case ExportWeights(_, recipient):
                self._export_weights(recipient)
                self._learner.event_loop.report(WeightsExported(recipient))
            case SetHyperparameters(_, hyperparameters, imports_weights):
                if imports_weights:
                    self._import_weights()
                self._learner.algorithm.set_hyperparameters(hyperparameters)
                self._checkpointer.feature_state[TUNING_KEY] = hyperparameters
                self._checkpointer.mark_unsaved(self._learner.algorithm)

    def _export_weights(self, recipient: int) -> None:
        folder = self._checkpointer.folder
        checkpoint = self._checkpointer.pack(self._learner.algorithm)
        CheckpointStore(folder.checkpoints).write(checkpoint, folder.of_policy(recipient).exported_weights)

    def _import_weights(self) -> None:
        """Load the donor's weights and optimiser as the next version, and drop the samples of the old ones."""
        learner = self._learner
        algorithm = self._learner.algorithm
        path = self._checkpointer.folder.exported_weights
        with learner.changing_weights():
            checkpoint = open_checkpoint(path)
            path.unlink()
            self._checkpointer.format.restore_model(checkpoint, algorithm.model)
            self._checkpointer.format.restore_optimizer(checkpoint, algorithm.model, algorithm.optimizer)
            algorithm.set_lr(float(checkpoint["curr_lr"]))
            algorithm.train_step += 1
        assert isinstance(learner.batcher, MultiAgentBatcher)
        learner.batcher.discard_older_than(algorithm.train_step)
        learner.publish_weights()


class PBT(RunnerListener):
    """Reviews each policy periodically by the rule in `rules.py`.

    It is attached even without `--with_pbt`, to restore the reward shaping that a resumed run's checkpoints hold.
    """

    def __init__(self, job: Job, progress: Sequence[Progress], ratings: Ratings, send: Send) -> None:
        self._ratings = ratings
        config = job.config.pbt
        run = job.config.run
        self._config = config
        self._mapping = job.mapping
        self._progress = progress
        self._send = send
        self._first = initial_hyperparameters(job.config, job.spec.reward_shaping)
        self._hyperparameters = {
            index: policy.start.feature_state[TUNING_KEY] for index, policy in enumerate(job.policies)
        }
        self._seed = job.seed
        self._period = run.period(config.pbt_period_env_steps, LONGEST_PERIOD)
        start = 2 * self._period if config.pbt_start_mutation is None else config.pbt_start_mutation
        # After a restart, the wait is not begun anew, or frequent faults would prevent every review.
        waited = [each.env_steps % self._period if job.full_restarts else 0 for each in progress]
        self._due = [
            max(start, each.env_steps + self._period - done) for each, done in zip(progress, waited, strict=True)
        ]
        # By recipient, while its donor exports: the donor, the recipient's next hyperparameters and the reason.
        self._pending: dict[int, tuple[int, Hyperparameters, str]] = {}
        self._restarted = job.full_restarts > 0
        if config.with_pbt and start >= run.train_for_env_steps:
            log.warning(f"The run ends before its first review, at {start:,} frames. Lower --pbt_start_mutation.")

    def on_start(self, processes: Sequence[ProcessId]) -> None:
        for policy, hyperparameters in self._hyperparameters.items():
            self._apply(policy, hyperparameters, self._first)
            if self._restarted and SHAPING in hyperparameters:  # The runner has repeated a later one, which is lost.
                self._send(ShapeRewards(policy, hyperparameters[SHAPING]))

    def on_report(self, process: ProcessId, report: Report) -> bool:
        if isinstance(report, WeightsExported):
            self._on_weights_exported(report)
        return False

    def on_update(self, report: Updated) -> None:
        policy = report.policy
        progress = self._progress[report.policy]
        if not self._config.with_pbt or progress.env_steps < self._due[policy] or progress.budget_spent:
            return
        scores = {each: score for each in self._mapping.rivals(policy) if (score := self._score(each)) is not None}
        if policy not in scores or len(scores) < 2:
            return
        self._due[policy] = progress.env_steps + self._period
        (seed,) = derive_seeds(self._seed, progress.env_steps, f"review {policy}", 1)
        hyperparameters_of = {
            each: {name: self._hyperparameters[each][name] for name in self._first} for each in scores
        }
        hyperparameters, donor = review(policy, scores, hyperparameters_of, self._first, rule_of(self._config), seed)
        if donor is None:
            self._set_hyperparameters(policy, hyperparameters, False)
        else:
            reason = f"its {self._objective(policy)} is {scores[policy]:.4g}, against {scores[donor]:.4g}"
            self._pending[policy] = donor, hyperparameters, reason
            self._send(ExportWeights(donor, policy))

    def _on_weights_exported(self, report: WeightsExported) -> None:
        donor, hyperparameters, reason = self._pending.pop(report.recipient)
        log.info("Policy %d takes the weights of policy %d: %s.", report.recipient, donor, reason)
        self._progress[report.recipient].forget_episodes()
        self._ratings.copy(donor, report.recipient)
        self._set_hyperparameters(report.recipient, hyperparameters, True)

    def _objective(self, policy: int) -> str:
        name = self._config.pbt_target_objective
        return "reward" if name == "true_objective" and name not in self._progress[policy].statistics else name

    def _score(self, policy: int) -> float | None:
        name = self._objective(policy)
        known = self._progress[policy].statistics
        if name not in known and name != SUCCESS and self._progress[policy].settled_mean("reward") is not None:
            raise UsageError(
                f"--pbt_target_objective={name} is not reported by the env. Choose from: {' '.join(known)}."
            )
        return None if policy in self._pending else self._progress[policy].mean(name)

    def _set_hyperparameters(self, policy: int, hyperparameters: Hyperparameters, imports_weights: bool) -> None:
        before = self._hyperparameters[policy]
        hyperparameters = before | hyperparameters
        self._hyperparameters[policy] = hyperparameters
        if imports_weights or hyperparameters != before:
            self._send(SetHyperparameters(policy, hyperparameters, imports_weights))
        self._apply(policy, hyperparameters, before)

    def _apply(self, policy: int, hyperparameters: Hyperparameters, before: Hyperparameters) -> None:
        """Log the new values, and send a changed reward shaping to the envs."""
        progress = self._progress[policy]
        old = numbers_in(before)
        new = numbers_in(hyperparameters)
        progress.points += [(f"zz_pbt/{name}", value, progress.env_steps) for name, value in new.items()]
        changed = {name: value for name, value in new.items() if value != old.get(name)}
        told = [
            f"{name.removeprefix('cfg_')} {value:.3g}" for name, value in changed.items() if name.startswith("cfg_")
        ]
        if weights := len(changed) - len(told):
            told.append(f"{weights} other reward weight{'s' if weights > 1 else ''}")
            self._send(ShapeRewards(policy, hyperparameters[SHAPING]))
        if told:
            log.info("Policy %d now has %s", policy, ", ".join(told))
