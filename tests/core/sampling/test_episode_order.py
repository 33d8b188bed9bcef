"""The window of training episodes, against envs whose episodes' lengths are drawn in advance."""

import types

import numpy as np
import pytest

from sf_core.sampling.episode_order import MOST_HELD, EpisodeAges, EpisodeOrder


def counted_lengths(draw, groups, width, rollout, rollouts, most=100):
    """Play envs whose next episode lasts `draw(group, column)` steps. Yield each round's counted (start, length)."""
    ages, order = [EpisodeAges(most) for _ in range(groups)], EpisodeOrder(groups, 1, rollout)
    began = np.zeros((groups, width), int)
    ends = np.array([[draw(group, column) for column in range(width)] for group in range(groups)])
    for first in range(0, rollouts * rollout, rollout):
        for group in range(groups):
            starts, ended = np.zeros((rollout + 1, width), bool), []
            starts[0] = began[group] == first
            for now in range(first + 1, first + rollout + 1):
                for column in (ends[group] == now).nonzero()[0]:
                    ended.append(
                        (0, now - first - 1, column, {"began": began[group, column], "len": now - began[group, column]})
                    )
                    began[group, column], ends[group, column] = now, now + draw(group, column)
                    starts[now - first, column] = True
            rows = types.SimpleNamespace(
                episode_starts=starts, valid=np.ones_like(starts[1:]), idle=np.zeros_like(starts)
            )
            order.add(group, ages[group].after_rollout(rows, ended, 1)[0])
        yield [(each["began"], each["len"]) for each in order.take(range(groups))[1]]


def test_an_episode_waits_for_all_that_began_before_it():
    lengths = {0: iter([2, 2, 2, 2, 9]), 1: iter([7, 9])}
    rounds = counted_lengths(lambda group, column: next(lengths[group]), groups=2, width=1, rollout=4, rollouts=2)
    assert list(rounds) == [[], [(0, 2), (0, 7), (2, 2), (4, 2), (6, 2)]]


@pytest.mark.parametrize(("groups", "width"), [(1, 64), (64, 1), (2, 1024)])
@pytest.mark.parametrize("long_share", [0.8, 0.2])
def test_every_window_is_a_fair_sample_from_the_start(groups, width, long_share):
    random, window, shares = np.random.default_rng(0), [], []
    for counted in counted_lengths(lambda *_: 200 if random.random() < long_share else 5, groups, width, 16, 50):
        window = [*window, *counted][-100:]
        shares += [np.mean([length == 200 for _, length in window])] if len(window) == 100 else []
    assert len(shares) > 10 and np.abs(np.array(shares) - long_share).max() < 0.15


def test_an_endless_episode_holds_the_others_back_only_for_a_while():
    rounds = list(counted_lengths(lambda group, column: 1 if column else 10**9, 1, 2, 50, MOST_HELD // 50 + 5))
    assert not rounds[0] and sum(map(len, rounds)) > MOST_HELD


def test_episodes_count_when_they_are_learned_from_whenever_their_report_comes():
    order, report = (
        EpisodeOrder(1, 2, 4),
        types.SimpleNamespace(ended=[(3, 0, {"len": 3})], oldest_age=0, unfollowed=[]),
    )
    order.add(0, report)
    assert order.take([]) == ([], []) and order.take([0, 1])[1] == [{"len": 3}]
    order.add(1, report)
    assert order.take([])[1] == [{"len": 3}]
