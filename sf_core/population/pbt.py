"""The runner's side of population-based training: when each policy is reviewed, and carrying out the verdict."""

import logging
from collections.abc import Callable, Sequence

from sf_core.algo.population import Tuning, review
from sf_core.config.sections import PbtConfig, RunConfig
from sf_core.envs.seeds import derive_seeds
from sf_core.experiment.hyperparameters import SHAPING, numbers_in, rule_of
from sf_core.sampling.policy_mapping import Roster
from sf_core.training.progress import Progress
from sf_core.workers.messages import Bequeath, Bequeathed, ForLearner, ShapeRewards, Tune

log = logging.getLogger(__name__)

LONGEST_PERIOD = 5_000_000  # frames


class Evolution:
    def __init__(
        self,
        config: PbtConfig,
        run: RunConfig,
        roster: Roster,
        first: Tuning,  # as the flags give it
        starts: Sequence[Tuning],  # this and `progress` have an item for each policy
        progress: Sequence[Progress],
        send: Callable[[ForLearner | ShapeRewards], None],
    ) -> None:
        self._config, self._roster, self._progress, self._send = config, roster, progress, send
        self._first, self._tunings, self._seed = first, dict(enumerate(starts)), run.seed or 0
        self._period = run.period(config.pbt_period_env_steps, LONGEST_PERIOD)
        start = 2 * self._period if config.pbt_start_mutation is None else config.pbt_start_mutation
        self._due = [max(start, own.env_steps + self._period) for own in progress]
        self._promised: dict[int, tuple[int, Tuning, str]] = {}  # to each heir: the donor, the tuning and the reason
        self._warned = False
        for policy, tuning in self._tunings.items():
            self._put_to_use(policy, tuning, self._first)
        if config.with_pbt and start >= run.train_for_env_steps:
            log.warning(f"The run ends before its first review, at {start:,} frames. Lower --pbt_start_mutation.")

    def after_update(self, policy: int) -> None:
        progress = self._progress[policy]
        if not self._config.with_pbt or progress.env_steps < self._due[policy] or progress.budget_spent:
            return
        scores = {each: score for each in self._roster.rivals(policy) if (score := self._score(each)) is not None}
        if policy not in scores or len(scores) < 2:
            return
        self._due[policy] = progress.env_steps + self._period
        (seed,) = derive_seeds(self._seed, progress.env_steps, f"review {policy}", 1)
        tunings = {each: {name: self._tunings[each][name] for name in self._first} for each in scores}
        tuning, donor = review(policy, scores, tunings, self._first, rule_of(self._config), seed)
        if donor is None:
            self._retune(policy, tuning, False)
        else:
            reason = f"its {self._objective(policy)} is {scores[policy]:.4g}, against {scores[donor]:.4g}"
            self._promised[policy] = donor, tuning, reason
            self._send(Bequeath(donor, policy))

    def on_bequeathed(self, report: Bequeathed) -> None:
        donor, tuning, reason = self._promised.pop(report.heir)
        if report.succeeded:
            log.info("Policy %d takes the weights of policy %d: %s.", report.heir, donor, reason)
            self._progress[report.heir].forget_episodes()
            self._progress[report.heir].rating = self._progress[donor].rating
            self._retune(report.heir, tuning, True)

    def _objective(self, policy: int) -> str:
        name = self._config.pbt_target_objective
        return "reward" if name == "true_objective" and name not in self._progress[policy].statistics else name

    def _score(self, policy: int) -> float | None:
        name, known = self._objective(policy), self._progress[policy].statistics
        if known and name not in known and not self._warned:
            self._warned = True
            log.warning("No policy is reviewed: --pbt_target_objective=%s is not one of %s.", name, ", ".join(known))
        return None if policy in self._promised else self._progress[policy].mean(name)

    def _retune(self, policy: int, tuning: Tuning, inherits: bool) -> None:
        before = self._tunings[policy]
        self._tunings[policy] = tuning = before | tuning
        if inherits or tuning != before:
            self._send(Tune(policy, tuning, inherits))
        self._put_to_use(policy, tuning, before)

    def _put_to_use(self, policy: int, tuning: Tuning, before: Tuning) -> None:
        progress, old, new = self._progress[policy], numbers_in(before), numbers_in(tuning)
        progress.points += [(f"zz_pbt/{name}", value, progress.env_steps) for name, value in new.items()]
        changed = {name: value for name, value in new.items() if value != old.get(name)}
        told = [
            f"{name.removeprefix('cfg_')} {value:.3g}" for name, value in changed.items() if name.startswith("cfg_")
        ]
        if weights := len(changed) - len(told):
            told.append(f"{weights} other reward weight{'s' * (weights > 1)}")
            self._send(ShapeRewards(policy, tuning[SHAPING]))
        if told:
            log.info("Policy %d now has %s", policy, ", ".join(told))
