"""A trained run from Python: its scores, videos and curves, and what a quiet run prints."""

import statistics
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from running import RECALL, RUN, average_reward, checkpoints, run_command, train_quickly
from toy_envs import Lottery, Recall, Steady, Strict

import sf_core


class EveryThird(Steady):
    """Says that every third episode is a success, and nothing of the others."""

    episodes = 0

    def step(self, action):
        *rest, ended, info = super().step(action)
        self.episodes += ended
        return *rest, ended, {"is_success": True} if self.episodes % 3 == 0 else info


def test_evaluate_returns_what_the_command_prints(capsys):
    run_dir = train_quickly(Lottery, 256, train_dir="a/b").run_dir
    capsys.readouterr()
    score = sf_core.evaluate(run_dir, episodes=20, seed=0, env=Lottery)
    rewards = [episode["reward"] for episode in score.episodes]
    margin = 2.093 * statistics.stdev(rewards) / 20**0.5
    assert capsys.readouterr() == ("", "") and len(rewards) == 20 and set(rewards) == {1, 50}
    assert (score.mean, score.env_steps, score.success_rate) == (statistics.fmean(rewards), 256, None)
    assert score.confidence_interval == pytest.approx((score.mean - margin, score.mean + margin), abs=0.01)
    assert sf_core.main(["eval", "a/b/default_experiment", "--max_num_episodes=20", "--seed=0"], env=Lottery) == 0
    assert average_reward(capsys.readouterr().out) == pytest.approx(score.mean)


@pytest.mark.parametrize("form", ["train_dir/default_experiment", "elsewhere/run", "./run/", "--experiment_dir=a b"])
def test_every_command_takes_a_runs_path(recall_run, form, capsys):
    path = Path(form.removeprefix("--experiment_dir="))
    path.parent.mkdir(exist_ok=True)
    recall_run.rename(path)
    env = f"--env={RECALL['env']}"
    assert sf_core.main(["enjoy", form, env, "--max_num_episodes=1"]) == 0
    assert sf_core.main(["train", form, env, "--serial_mode", "--train_for_env_steps=25500"]) == 0
    assert checkpoints(run=path)[-1]["env_steps"] >= 25_500
    for command in ("enjoy", "eval", "export", "push"):
        assert sf_core.main([command, "train_dir/missing"]) == 2
        assert "There is no run at" in capsys.readouterr().err


def test_record_video_returns_the_file(recall_run, capsys):
    capsys.readouterr()
    path = sf_core.record_video(recall_run, episodes=2, env=Recall, video_name="two")
    assert path == recall_run / "two.mp4" and b"avc1" in path.read_bytes() and capsys.readouterr().out == ""


@pytest.mark.parametrize("vector", [None, 4])
def test_curves_are_a_tidy_table_whose_seeds_line_up(vector):
    """A vector env's reset steps are not counted, so its updates end at other frames for each seed."""
    for seed in (1, 2):
        flags = {"env_agents": vector, "num_envs_per_worker": 2, "score_episodes": 2}
        train_quickly("CartPole-v1", 5120, seed=seed, experiment=f"many/{seed}", **flags)
    rows = sf_core.load_curves("train_dir/many")
    assert rows == sf_core.load_curves([Path("train_dir/many/1"), "train_dir/many/2"])
    assert {tuple(row) for row in rows} == {("run", "seed", "policy", "tag", "env_steps", "value", "wall_time")}
    rewards = sf_core.load_curves("train_dir/many", tags="reward")
    for seed in (1, 2):
        steps = [row["env_steps"] for row in rewards if row["seed"] == seed]
        assert [each for each in steps if 256 < each < 5120] == list(range(512, 5120, 256)) and steps[-1] >= 5120
    with pytest.raises(sf_core.UsageError, match="Did you mean reward/reward"):
        sf_core.load_curves("train_dir", tags=["reward/rewards"])


def test_a_result_says_what_its_score_is_over_and_is_the_same_when_nothing_is_left_to_train(capsys):
    flags = {"num_envs_per_worker": 1, "decorrelate_envs_on_one_worker": False, "stats_avg": 90, "async_rl": False}
    flags["score_episodes"] = 21
    first = train_quickly(EveryThird, 1024, **flags, eval_every_env_steps=600, eval_episodes=12)
    # Episode 204 was the last to end, so the oldest is 115, at step 575. By then 512 had been learned from.
    assert (first.mean_reward, first.mean_reward_episodes, first.mean_reward_age) == (5, 21, 0)
    assert first.training_reward == 5 and first.success_rate == pytest.approx(1 / 3) and first.eval_reward == 5
    output = capsys.readouterr().out
    assert "success rate 33%, over the last 90 episodes. The oldest of them ended 512 frames ago" in output
    assert "Evaluation at 1,024 frames: reward 5.00 and success rate 33% over 12 episodes" in output

    again = train_quickly(EveryThird, 1024, **flags)
    assert vars(again) == vars(first) | {"fps": 0, "success_rate": pytest.approx(1 / 3)}
    assert (
        sf_core.evaluate(first.run_dir, 6, env=EveryThird, num_workers=1, num_envs_per_worker=1).success_rate == 1 / 3
    )


class Arm(Steady):
    """Pays for one of two arms. An episode is a success if the last pull was of arm 0."""

    def __init__(self, arm=1):
        super().__init__(length=20)
        self.arm = arm

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        return obs, float(action == self.arm), *ends, {"is_success": action == 0}


@pytest.mark.parametrize("serial", [True, False])
def test_the_best_checkpoint_holds_the_weights_that_evaluated_best(serial, capsys):
    """Training makes the policy ever worse on the evaluation's env, so the best must be an early one."""
    flags = {"env_kwargs": {"arm": 1}, "eval_env_kwargs": {"arm": 0}, "num_workers": 1, "learning_rate": 3e-4}
    flags |= {"eval_every_env_steps": 1024, "eval_episodes": 4, "serial_mode": serial, "deterministic": True}
    flags |= {"lr_schedule": "constant", "entropy_floor": 0, "num_epochs": 4}  # a smaller budget repeats the start
    run_dir = train_quickly(Arm, 8192, **flags).run_dir
    points = sf_core.load_curves(run_dir, tags="eval/reward")
    top, (best,) = max(points[::-1], key=lambda row: row["value"]), checkpoints("best_*.pth")
    assert (best["env_steps"], best["best_performance"]) == (top["env_steps"], top["value"])
    assert f"The best checkpoint is from {top['env_steps']:,} frames" in capsys.readouterr().out
    assert top["env_steps"] < 8192 or not serial  # a separate evaluator may start late

    train_quickly(Arm, top["env_steps"], **flags, experiment="short")
    torch.testing.assert_close(best["model"], checkpoints(run=RUN.with_name("short"))[-1]["model"], atol=0, rtol=0)
    train_quickly(Arm, 9000, **flags, load_checkpoint_kind="best")
    assert checkpoints()[-1]["train_step"] == 9216 // 256 * 8


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({}, "ended before --save_best_after"),
        ({"save_best_after": 0, "stats_avg": 1000}, "fewer than --stats_avg=1000 episodes"),
        ({"eval_every_env_steps": 256, "save_best_metric": "luck"}, "luck is not one of reward, len, is_success"),
        ({"eval_every_env_steps": 256}, None),
        ({"save_best_after": 0, "stats_avg": 5}, None),
    ],
)
def test_a_best_metric_gives_a_checkpoint_or_a_warning(flags, warning, capsys):
    train_quickly(Arm, 512, **{"save_best_metric": "is_success", "num_envs_per_worker": 2} | flags)
    errors = capsys.readouterr().err
    assert warning in errors if warning else errors == ""
    assert len(list(RUN.glob("checkpoint_p0/best_*_is_success_*"))) == (warning is None)


def test_a_quiet_run_prints_nothing_or_one_bar_and_keeps_its_log(capfd):
    train_quickly(Steady, 256, quiet=True, serial_mode=False, num_workers=1)
    assert capfd.readouterr() == ("", "") and "Collected {0: 256}" in (RUN / "sf_log.txt").read_text()
    train_quickly(Steady, 512, progress_bar=True)
    output, bar = capfd.readouterr()
    assert output == "" and bar.count("\n") == 1 and f"100% [{'#' * 20}] 512 frames, reward 5.00" in bar
    assert run_command("train", env="CartPole-v1", quiet=True, gamma=2) == 2 and "--gamma" in capfd.readouterr().err


def test_the_log_counts_the_steps_of_the_warm_up(capsys):
    steps = []

    class Counting(Steady):
        def __init__(self):
            super().__init__()
            self.is_training = sf_core.env_context().training

        def step(self, action):
            steps.extend([action] * self.is_training)
            return super().step(action)

    train_quickly(Counting, 256, async_rl=False, num_envs_per_worker=4)
    # The four envs start 0, 8, 16 and 24 steps in.
    assert "Warm-up: 48 random steps" in capsys.readouterr().out and 256 + 48 <= len(steps) <= 256 + 48 + 32


SPACES = (
    gym.spaces.Dict(
        {
            "image": gym.spaces.Box(0, 255, (8, 8, 3), np.uint8),
            "turn": gym.spaces.Discrete(3),
            "word": gym.spaces.Text(2, min_length=2),
        }
    ),
    gym.spaces.Dict({"force": gym.spaces.Box(-3, 3, (2,)), "gear": gym.spaces.MultiDiscrete([3, 2], start=[1, 1])}),
)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_batch_gets_what_each_observation_gets_alone(count):
    policy = sf_core.load_policy(train_quickly(lambda: Strict(*SPACES), 256, use_rnn=True, rnn_size=8).run_dir)
    SPACES[0].seed(count)
    state, states = None, [None] * count
    for _ in range(2):
        each = [SPACES[0].sample() for _ in range(count)]
        stacked = {
            key: [obs[key] for obs in each] if key == "word" else np.stack([obs[key] for obs in each])
            for key in each[0]
        }
        values = [policy.value(obs, own) for obs, own in zip(each, states, strict=True)]
        np.testing.assert_allclose(policy.value(stacked, state), values, atol=1e-5)
        alone, states = zip(*(policy.act(obs, own, True) for obs, own in zip(each, states, strict=True)), strict=True)
        listed, (actions, state) = policy.act(each, state, True)[0], policy.act(stacked, state, True)
        for key in ("force", "gear"):
            np.testing.assert_allclose([actions[key], listed[key]], [[action[key] for action in alone]] * 2, atol=1e-5)
        torch.testing.assert_close(state, torch.cat(states), atol=1e-5, rtol=0)
    with pytest.raises(sf_core.UsageError, match="state is an array of shape"):
        policy.act(stacked, torch.zeros(count + 1, 8))


@pytest.mark.parametrize("part", [gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(9)], ids=str)
def test_a_list_of_tuples_is_not_read_transposed(part):
    space = gym.spaces.Tuple([part, part], seed=0)
    policy = sf_core.load_policy(train_quickly(lambda: Strict(space, gym.spaces.Discrete(2)), 256).run_dir)
    for count in (1, 2, 5):
        each = [space.sample() for _ in range(count)]
        alone = [policy.value(list(obs)) for obs in each]
        np.testing.assert_allclose(
            [policy.value(each), policy.value(tuple(map(np.stack, zip(*each, strict=True))))], [alone] * 2, atol=1e-5
        )


def test_a_run_that_was_stopped_before_its_last_evaluation_makes_up_for_it():
    train_quickly(Steady, 512)
    assert train_quickly(Steady, 512, eval_every_env_steps=10**6).eval_reward == 5
    assert train_quickly(Steady, 512).env_steps == 512 and len(sf_core.load_curves(RUN, tags="eval/reward")) == 1
