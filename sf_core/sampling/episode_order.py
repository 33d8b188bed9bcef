"""Counting episodes in the order in which they began, since those that end first are the short ones.

An episode is held back until all that began before it have ended. The latest that are counted are then a fair sample of
the policy's episodes, however many envs there are, and also just after the envs have started together.
"""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sf_core.envs.arrays import Array, to_numpy
from sf_core.envs.infos import Episode
from sf_core.sampling.rollout import Ended
from sf_core.sampling.rollout_buffers import Trajectories

# Beyond this many held episodes, those that hold them back may never end, and are no longer waited for.
MOST_HELD = 2000


class EndedEpisode(NamedTuple):
    """An episode that ended in a rollout."""

    age: int  # This counts the steps from its start to the end of that rollout.
    column: int
    episode: Episode


class RolloutEpisodes(NamedTuple):
    """What a rollout tells of its group's episodes."""

    ended: list[EndedEpisode]
    oldest_age: int  # This is the age of the oldest episode that goes on.
    unfollowed: list[Episode]  # These ended too, but do not count towards the scores.


class EpisodeAges:
    """Follows when the episodes of one env group began, from one rollout to the next.

    It follows only the first `most` that begin in each rollout, which bounds the reports without favouring any length.
    With `reports_all`, the others are reported too, for a callback to see.
    """

    def __init__(self, most: int, reports_all: bool = False) -> None:
        self._most = most
        self._reports_all = reports_all
        self._clock = 0
        self._carried: np.ndarray | int = 0

    def after_rollout(self, rows: Trajectories[Array], ended: Iterable[Ended], players: int) -> list[RolloutEpisodes]:
        """Take the episodes that ended in a rollout, and return a report for each of the first `players`."""
        starts, valid, idle = map(to_numpy, (rows.episode_starts, rows.valid, rows.idle))
        steps = len(valid)
        acts = starts[:-1] & valid & ~idle[:-1]
        is_followed = np.ones(starts.shape, bool)
        is_followed[:-1] = ~acts | (acts.cumsum().reshape(acts.shape) <= self._most)

        # Each cell gets the time of its episode's start, doubled so that the lowest bit says whether it is followed.
        times = self._clock + np.arange(steps + 1)[:, None]
        marks = np.where(starts, 2 * times + is_followed, 0)
        marks[0] = np.where(starts[0], marks[0], self._carried)
        marks = np.maximum.accumulate(marks)
        self._carried = marks[-1]
        self._clock = self._clock + steps

        oldest_age = self._clock - int(marks[-1].min(initial=2 * self._clock, where=marks[-1] % 2 == 1)) // 2
        reports = [RolloutEpisodes([], oldest_age, []) for _ in range(players)]
        for player, step, column, episode in ended:
            began, followed = divmod(marks.item(step, column), 2)
            if followed and player < players:
                reports[player].ended.append(EndedEpisode(self._clock - began, column, episode))
            elif self._reports_all and player < players:
                reports[player].unfollowed.append(episode)
        return reports


class EpisodeOrder:
    """Puts one policy's episodes from all env groups in order, as the learner takes their rollouts.

    So the scores keep pace with the frames that are learned from, and a deterministic run repeats them exactly.
    """

    def __init__(self, groups: int, buffers_per_group: int, rollout: int) -> None:
        self._groups = groups
        self._buffers_per_group = buffers_per_group
        self._rollout = rollout
        self._reported: dict[int, deque[RolloutEpisodes]] = defaultdict(deque)  # The keys are buffers.
        self._taken: deque[int] = deque()  # The reports of these buffers are still on their way.
        self._rollouts = 0
        self._serials = itertools.count()
        self._oldest: dict[int, int] = {}  # It says, for each group, when the oldest episode that goes on began.
        self._given_up_before = 0
        self._held: list[tuple[int, int, int, int, Episode]] = []

    def add(self, buffer: int, episodes: RolloutEpisodes) -> None:
        self._reported[buffer].append(episodes)

    def forget_reports(self) -> None:
        """Stop waiting for reports, because a worker that died may have lost some."""
        self._reported.clear()
        self._taken.clear()

    def take(self, buffers: Iterable[int]) -> tuple[list[Episode], list[Episode]]:
        """Return the episodes that ended in these buffers, and those that can be counted now."""
        self._taken += buffers
        ended: list[Episode] = []
        counted: list[Episode] = []
        while self._taken and self._reported[self._taken[0]]:
            buffer = self._taken.popleft()
            report = self._reported[buffer].popleft()
            group = buffer // self._buffers_per_group
            now = (self._rollouts // self._groups + 1) * self._rollout  # An average group has taken this many steps.
            self._rollouts += 1
            self._oldest[group] = now - report.oldest_age
            for age, column, episode in report.ended:
                heapq.heappush(self._held, (now - age, group, column, next(self._serials), episode))
                ended.append(episode)
            ended += report.unfollowed
            if len(self._held) > MOST_HELD + len(report.ended):
                self._given_up_before = now
        began_before = max(min(self._oldest.values(), default=0), self._given_up_before)
        while self._held and self._held[0][0] < began_before:
            counted.append(heapq.heappop(self._held)[-1])
        return ended, counted
