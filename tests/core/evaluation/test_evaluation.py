import csv
import math
import random
import re
import statistics

import numpy as np
import pytest
from running import RUN, average_reward, checkpoints, curve, run_command, train_quickly
from torch.testing import assert_close
from toy_envs import Steady

from sf_core.evaluation.periodic import EvaluationScores
from sf_core.evaluation.scores import student_quantile
from sf_core.evaluation.worker import Evaluated
from sf_core.storage.summaries import read_curve
from sf_core.training.progress import Progress

LOTTERY = "toy_envs:Lottery-v0"


def played(folder="."):
    with (RUN / folder / "eval_p0.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize(("degrees", "quantile"), [(1, 12.706), (2, 4.303), (9, 2.262), (99, 1.984), (10**6, 1.960)])
def test_students_t_matches_the_tables(degrees, quantile):
    assert student_quantile(degrees) == pytest.approx(quantile, abs=1e-3)


def test_eval_does_not_favour_short_episodes(capsys):
    """The first 100 of 100 envs' episodes to end would nearly all be short."""
    train_quickly(LOTTERY, 256)
    capsys.readouterr()
    flags = {"env": LOTTERY, "max_num_episodes": 100, "num_workers": 2, "num_envs_per_worker": 50, "seed": 0}
    assert run_command("eval", **flags, csv_folder_name="scores") == 0
    rewards = [row["reward"] for row in played("scores")]
    mean, margin = statistics.fmean(rewards), 1.9842 * statistics.stdev(rewards) / math.sqrt(100)
    assert len(rewards) == 100 and mean == pytest.approx(25.5, abs=7.5)

    lines = capsys.readouterr().out.splitlines()
    assert average_reward(lines[-3]) == pytest.approx(mean)
    interval = re.match(r"95% confidence interval: (\S+) to (\S+) ", lines[-2]).groups()
    assert list(map(float, interval)) == pytest.approx([mean - margin, mean + margin], abs=0.002)


@pytest.mark.parametrize("count", [1, 7])
def test_eval_plays_exactly_what_was_asked_and_a_seed_repeats_it(count, device_flag):
    train_quickly("CartPole-v1", 256)
    for folder in "ab":
        flags = {"max_num_episodes": count, "num_workers": 3, "num_envs_per_worker": 2, "device": device_flag}
        assert run_command("eval", **flags, seed=5, csv_folder_name=folder) == 0
    assert played("a") == played("b") and len(played("a")) == count


class Noisy(Steady):
    """Draws from the global generators, as many envs do."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay + action * (np.random.random() + random.random() - 1) / 100, *rest


@pytest.mark.parametrize("layout", [{"serial_mode": True}, {"serial_mode": False, "async_rl": False, "num_workers": 1}])
def test_evaluating_a_second_env_has_its_own_curve_and_changes_nothing(layout):
    train_quickly(Noisy, 2048, experiment="off", **layout)
    train_quickly(Noisy, 2048, eval_env=lambda: Noisy(pay=3), eval_every_env_steps=512, eval_episodes=6, **layout)
    assert_close(checkpoints()[-1]["model"], checkpoints(run=RUN.with_name("off"))[-1]["model"], atol=0, rtol=0)

    points = read_curve(RUN / ".summary" / "0", "eval/reward")
    assert {point.env_steps for point in points} <= {512, 1024, 1536, 2048} and points[-1].env_steps == 2048
    assert [point.value for point in points] == pytest.approx([15] * len(points), abs=0.1)
    assert curve("reward/reward")[-1] == pytest.approx(5, abs=0.1) and curve("eval/steps")[-1] == 5


@pytest.mark.parametrize(
    ("flags", "reward"), [({}, 10), ({"eval_env_kwargs": {"pay": 4}}, 20), ({"eval_env": Steady}, 5)]
)
def test_the_evaluation_env_gets_the_right_arguments(flags, reward):
    train_quickly("toy_envs:Steady-v0", 512, env_kwargs={"pay": 2}, eval_every_env_steps=256, **flags)
    assert curve("eval/reward") == [reward] * 2


def test_evaluation_follows_the_weights():
    train_quickly("CartPole-v1", 16_384, eval_every_env_steps=256, eval_deterministic=False, eval_episodes=4)
    rewards = curve("eval/reward")
    assert rewards[0] < 50 and rewards[-1] > 100


def test_a_score_that_arrives_before_its_announcement_is_not_waited_for():
    evaluations = EvaluationScores(Progress(0, 100, None, 10))
    evaluations.record(Evaluated(50, [(0, {"reward": 1.0})], complete=True))
    evaluations.expect(50)
    assert not evaluations.pending
    evaluations.expect(100)
    assert evaluations.pending
