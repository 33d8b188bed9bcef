"""Copies of the weights that a learner sets aside every so many frames: for evaluation, and for self-play."""

from typing import NamedTuple

from sf_core.algo.population import thinned
from sf_core.experiment.checkpointer import Checkpointer, try_to
from sf_core.learning.ppo import PPO
from sf_core.learning.weights import SharedWeights
from sf_core.models.actor_critic import ActorCritic
from sf_core.workers.messages import OpponentAdded, Reporter


class Snapshots(NamedTuple):
    """Where weights go each time that `every` more frames are learned from, with their frames as their version."""

    weights: SharedWeights
    every: int

    def due(self, steps_before: int, steps: int) -> bool:
        return steps // self.every > steps_before // self.every


class OpponentPool:
    """A policy's pool, kept alike in shared memory, on disk and in the runner's ratings."""

    def __init__(
        self, pool: Snapshots, policy: int, learner: PPO, checkpointer: Checkpointer, report: Reporter
    ) -> None:
        self._pool, self._policy, self._learner = pool, policy, learner
        self._checkpointer, self._report = checkpointer, report

    def fill(self, spare: ActorCritic) -> None:
        weights = self._pool.weights
        for env_steps, rating in self._checkpointer.load_pool(spare, len(weights.versions())):
            weights.publish(spare, env_steps)
            self._report(OpponentAdded(self._policy, env_steps, rating))
        if max(weights.versions()) < 0:
            self._freeze()

    def freeze_if_due(self, steps_before: int) -> None:
        if self._pool.due(steps_before, self._learner.env_steps):
            self._freeze()

    def _freeze(self) -> None:
        weights, newest = self._pool.weights, self._learner.env_steps
        held = weights.versions()
        kept = thinned([newest, *(version for version in held if version >= 0)], len(held))
        self._report(OpponentAdded(self._policy, newest, self._checkpointer.rating))
        weights.publish(self._learner.model, newest, next(copy for copy, each in enumerate(held) if each not in kept))
        try_to(lambda: self._checkpointer.freeze(self._learner, kept))
