import pytest

from sf_core.training.progress import Progress
from sf_core.workers.messages import Sampled, Updated


def test_speed_and_time_left_leave_out_start_up_and_earlier_runs():
    now = 0.0
    progress = Progress(env_steps=5000, step_budget=20_000, time_budget=None, episode_window=2, clock=lambda: now)
    now = 100.0
    progress.start_clock()
    for seconds in (10, 10, 5, 5):
        now += seconds
        progress.record_update(Updated(progress.env_steps + 1500, {}))
    now += 3
    assert (progress.fps(10), progress.fps(60), progress.overall_fps()) == (300, 200, 200)
    assert progress.seconds_left() == pytest.approx(45)
    assert not progress.budget_spent
    now += 30
    assert (progress.fps(10), progress.fps(60)) == (0, 200)  # it has stalled


def test_scores_cover_the_last_episodes_and_settle_when_the_window_is_full():
    progress = Progress(0, 100, None, episode_window=2)
    progress.record_sampling(Sampled(1, [{"reward": 9.0}]))
    assert (progress.mean("reward"), progress.settled_mean("reward")) == (9, None)
    progress.record_sampling(Sampled(1, [{"reward": 1.0}, {"reward": 2.0, "true_objective": 5.0}]))
    assert progress.settled_mean("reward") == 1.5
    scalars = progress.scalars()
    assert [scalars[tag] for tag in ("reward/reward", "reward/reward_max", "policy_stats/avg_true_objective")] == [
        1.5,
        2,
        5,
    ]
