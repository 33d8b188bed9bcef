"""The scores of a batched env's copies, and the checks on copies that diverge or never reset. All is on the host."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium.vector import AutoresetMode

from sf_core.envs.adapters import FinishedEpisodes
from sf_core.envs.arrays import may_have_any
from sf_core.envs.infos import Info, episode_record, info_of
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault

log = logging.getLogger(__name__)


MOST_REPEATED_ENDS = 20  # A copy that ends on this many consecutive steps is taken not to reset itself.
MOST_LOST_EPISODES = 5  # A copy that diverges in this many consecutive episodes is taken to be broken for good.

NO_FINAL_OBSERVATION = (
    "The env truncates episodes without giving info['final_obs'], so the observation before the last stands in for "
    "it. Add it, for exact values."
)

# These are which copies ended, which were truncated, what they reported, the autoreset mode, and whether the env gave
# final observations.
Ends = tuple[np.ndarray, np.ndarray, Info | Sequence[Info | None], AutoresetMode, bool]


class Diverged(Exception):
    """So many copies have given NaN or infinity, or one so often, that the whole env must be rebuilt."""


class CopyScores:
    """Adds up the episodes of a batched env's copies on the host, and notices copies that misbehave."""

    def __init__(self, spec: EnvSpec, first_index: int, may_not_reset: bool) -> None:
        count = spec.num_agents
        self._frameskip = spec.frameskip
        self._first_index = first_index
        self._may_not_reset = may_not_reset
        self._has_warned = False
        self._steps = 0
        self._scores = np.zeros(count)
        self._scored = np.ones(count, bool)
        self._began = np.zeros(count, np.int64)  # This holds the step at which each episode began.
        self._ends, self._repeated_ends = np.zeros((2, count), np.int64)
        self._has_diverged = np.zeros(count, bool)  # This is about the episode that goes on.
        self._lost_episodes: np.ndarray | None = None  # These are consecutive. It is None until a copy diverges.

    def add(
        self, rewards: np.ndarray, broken: np.ndarray | None, ends: Ends | None, finished: FinishedEpisodes
    ) -> list[int]:
        """Count a step, and append the episodes that ended to `finished`.

        Returns the batch indices of the copies whose episode has just been lost to NaN or infinity.
        """
        self._steps += 1
        diverged = []
        if broken is not None and broken.any():
            diverged = self._lose_episodes(broken)
            rewards = np.where(broken, 0, rewards)
        self._scores += rewards
        if ends is not None and may_have_any(ends[0]):
            self._end_episodes(*ends, finished)
        return diverged

    def forget(self, every: bool) -> None:
        """Do not report the episodes that have taken a step, or with `every`, any that has begun."""
        self._scored &= (self._began >= self._steps) & (not every)

    def _lose_episodes(self, broken: np.ndarray) -> list[int]:
        if 2 * np.count_nonzero(broken) > len(broken):
            raise Diverged(f"gave NaN or infinity in {np.count_nonzero(broken)} of its {len(broken)} copies at once.")
        log.warning(
            "A copy of the env gave NaN or infinity. Such an episode is neither learned from nor scored, and "
            "train/valids_fraction shows the share of steps that are kept."
        )
        (indices,) = (broken & ~self._has_diverged).nonzero()
        self._has_diverged |= broken
        self._scored &= ~broken
        if self._lost_episodes is None:
            self._lost_episodes = np.zeros(len(broken), np.int64)
        return (self._first_index + indices).tolist()

    def _end_episodes(
        self,
        ended: np.ndarray,
        truncated: np.ndarray,
        info: Info | Sequence[Info | None],
        mode: AutoresetMode,
        has_final: bool,
        finished: FinishedEpisodes,
    ) -> None:
        if mode is AutoresetMode.SAME_STEP and not has_final:
            if not self._has_warned and truncated.any():
                self._has_warned = True
                log.warning(NO_FINAL_OBSERVATION)
            if self._may_not_reset:
                self._check_resets(ended, truncated)
        if self._lost_episodes is not None:
            self._lost_episodes[ended] = ((self._lost_episodes + 1) * self._has_diverged)[ended]
            self._has_diverged &= ~ended
            if self._lost_episodes.max() >= MOST_LOST_EPISODES:
                raise Diverged(f"gave NaN or infinity in {MOST_LOST_EPISODES} consecutive episodes of one copy.")

        (indices,) = (ended & self._scored).nonzero()
        scores = self._scores[indices].tolist()
        starts = self._began[indices].tolist()
        for index, score, began in zip(indices.tolist(), scores, starts, strict=True):
            length = (self._steps - began) * self._frameskip
            entry = (
                {} if not len(info) else info_of(index, len(ended), info) if isinstance(info, Mapping) else info[index]
            )
            finished.append((self._first_index + index, episode_record(score, length, entry or {})))
        self._scores[ended] = 0
        self._scored[ended] = True
        self._began[ended] = self._steps + (mode is AutoresetMode.NEXT_STEP)

    def _check_resets(self, ended: np.ndarray, truncated: np.ndarray) -> None:
        """Raise EnvFault if a copy that has played a longer episode keeps ending at every step."""
        at_once = (self._steps - self._began == 1)[ended]
        if (at_once & (self._began[ended] == 0)).any():  # The env does have episodes of one step.
            self._may_not_reset = False
            return
        self._ends[ended] += 1
        self._repeated_ends[ended] = (self._repeated_ends[ended] + 1) * at_once
        ever_since_the_first = self._repeated_ends == self._ends - 1
        if ((self._repeated_ends >= MOST_REPEATED_ENDS) & (truncated | ever_since_the_first)).any():
            raise EnvFault(
                "A copy of the env ends its episode at every step, so it does not seem to reset itself. Have step "
                "reset the copies that end, or say how it does in metadata['autoreset_mode']."
            )
