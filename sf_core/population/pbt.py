"""The runner's side of population-based training: when each policy is reviewed, and carrying out the verdict."""

import logging
from collections.abc import Callable, Sequence

from sf_core.algo.population import Hyperparameters, review
from sf_core.config.sections import PbtConfig, RunConfig
from sf_core.envs.seeds import derive_seeds
from sf_core.experiment.hyperparameters import SHAPING, numbers_in, rule_of
from sf_core.sampling.policy_mapping import PolicyMapping
from sf_core.training.progress import Progress
from sf_core.workers.messages import ExportWeights, ForLearner, SetHyperparameters, ShapeRewards, WeightsExported

log = logging.getLogger(__name__)

LONGEST_PERIOD = 5_000_000  # frames


class PBT:
    def __init__(
        self,
        config: PbtConfig,
        run: RunConfig,
        mapping: PolicyMapping,
        first: Hyperparameters,  # as the flags give it
        starts: Sequence[Hyperparameters],  # this and `progress` have an item for each policy
        progress: Sequence[Progress],
        send: Callable[[ForLearner | ShapeRewards], None],
    ) -> None:
        self._config, self._mapping, self._progress, self._send = config, mapping, progress, send
        self._first, self._hyperparameters, self._seed = first, dict(enumerate(starts)), run.seed or 0
        self._period = run.period(config.pbt_period_env_steps, LONGEST_PERIOD)
        start = 2 * self._period if config.pbt_start_mutation is None else config.pbt_start_mutation
        self._due = [max(start, own.env_steps + self._period) for own in progress]
        self._promised: dict[
            int, tuple[int, Hyperparameters, str]
        ] = {}  # to each heir: the donor, the tuning and the reason
        self._warned = False
        for policy, hyperparameters in self._hyperparameters.items():
            self._put_to_use(policy, hyperparameters, self._first)
        if config.with_pbt and start >= run.train_for_env_steps:
            log.warning(f"The run ends before its first review, at {start:,} frames. Lower --pbt_start_mutation.")

    def after_update(self, policy: int) -> None:
        progress = self._progress[policy]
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
            self._promised[policy] = donor, hyperparameters, reason
            self._send(ExportWeights(donor, policy))

    def on_weights_exported(self, report: WeightsExported) -> None:
        donor, hyperparameters, reason = self._promised.pop(report.recipient)
        if report.succeeded:
            log.info("Policy %d takes the weights of policy %d: %s.", report.recipient, donor, reason)
            self._progress[report.recipient].forget_episodes()
            self._progress[report.recipient].rating = self._progress[donor].rating
            self._set_hyperparameters(report.recipient, hyperparameters, True)

    def _objective(self, policy: int) -> str:
        name = self._config.pbt_target_objective
        return "reward" if name == "true_objective" and name not in self._progress[policy].statistics else name

    def _score(self, policy: int) -> float | None:
        name, known = self._objective(policy), self._progress[policy].statistics
        if known and name not in known and not self._warned:
            self._warned = True
            log.warning("No policy is reviewed: --pbt_target_objective=%s is not one of %s.", name, ", ".join(known))
        return None if policy in self._promised else self._progress[policy].mean(name)

    def _set_hyperparameters(self, policy: int, hyperparameters: Hyperparameters, inherits: bool) -> None:
        before = self._hyperparameters[policy]
        self._hyperparameters[policy] = hyperparameters = before | hyperparameters
        if inherits or hyperparameters != before:
            self._send(SetHyperparameters(policy, hyperparameters, inherits))
        self._put_to_use(policy, hyperparameters, before)

    def _put_to_use(self, policy: int, hyperparameters: Hyperparameters, before: Hyperparameters) -> None:
        progress, old, new = self._progress[policy], numbers_in(before), numbers_in(hyperparameters)
        progress.points += [(f"zz_pbt/{name}", value, progress.env_steps) for name, value in new.items()]
        changed = {name: value for name, value in new.items() if value != old.get(name)}
        told = [
            f"{name.removeprefix('cfg_')} {value:.3g}" for name, value in changed.items() if name.startswith("cfg_")
        ]
        if weights := len(changed) - len(told):
            told.append(f"{weights} other reward weight{'s' * (weights > 1)}")
            self._send(ShapeRewards(policy, hyperparameters[SHAPING]))
        if told:
            log.info("Policy %d now has %s", policy, ", ".join(told))
