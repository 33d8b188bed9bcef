"""A score is the saved agent's, in the env's own rewards, and a seed repeats it."""

import fcntl
import functools
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from pettingzoo.utils import conversions
from pettingzoo.utils.wrappers import ClipRewardParallelV1, ClipRewardV1
from running import RUN, checkpoints, curve, run_command, train_quickly
from toy_envs import Strict, Wage
from toy_games import Relay, Salaries

import sf_core
from sf_core.launch.outcome import episodes_to_score
from sf_core.storage.summaries import Summaries, event_files, read_events


class Improving(Wage):
    """Pays 1 for action 1, so the mean over all of training is far below the final policy's 7."""

    def step(self, action):
        return self.observation_space.low, float(action), *super().step(action)[2:]


class Bonus(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 100, *rest


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


class scale_rewards(gym.Wrapper):
    """As SuperSuit's are: a plain wrapper, of one env or of several agents, that only its name gives away."""

    def step(self, action):
        obs, rewards, *rest = self.env.step(action)
        return obs, [10 * each for each in rewards] if isinstance(rewards, list) else 10 * rewards, *rest


class Wages(Wage):
    """Two agents that reset themselves, as Sample Factory's do. `form` makes lists, or a batch's arrays or tensors."""

    num_agents = 2

    def __init__(self, form):
        super().__init__()
        self.form, self.infos = form, [{}, {}] if form is list else {}
        vars(self).update({} if form is list else {"num_envs": 2})

    def reset(self, *, seed=None, options=None):
        return self.form([super().reset(seed=seed)[0].tolist()] * 2), self.infos

    def step(self, actions):
        _, pay, ended, *_ = super().step(0)
        obs = self.reset()[0] if ended else self.form([[0.0]] * 2)
        return obs, self.form([pay] * 2), self.form([ended] * 2), self.form([False] * 2), self.infos


def clipped():
    return wrappers.ClipReward(Wage(), -1, 1)


def test_the_result_and_the_ranking_are_the_saved_agents(capsys):
    result = train_quickly(Improving, 16_000, stats_avg=10_000, learning_rate=1e-4)
    assert result.training_reward < 6.5 < result.mean_reward and result.mean_reward_episodes == 100
    assert train_quickly(Improving, 16_000, stats_avg=10_000, learning_rate=1e-4).mean_reward == result.mean_reward
    capsys.readouterr()
    assert sf_core.main(["report", "train_dir"]) == 0
    assert re.search(rf"each saved agent:\n.*\n +1 +{result.mean_reward:.2f} ", capsys.readouterr().out)


def test_a_run_that_was_not_scored_is_ranked_apart_until_its_command_is_repeated(capsys):
    train_quickly(Wage, 256, experiment="scored")
    assert train_quickly(Wage, 256, experiment="not", score_episodes=0).mean_reward is None
    assert sf_core.main(["report", "train_dir"]) == 0
    assert "by the last reward/reward of each run" in capsys.readouterr().out
    assert train_quickly(Wage, 256, experiment="not", score_episodes=3).mean_reward == 21


def test_a_setting_with_a_value_that_is_not_a_number_is_ranked_last(capsys):
    for name, (gamma, value) in enumerate([(0.5, 9.0), (0.5, np.nan), (0.7, np.inf), (0.9, 1.0)]):
        train_quickly(Wage, 256, experiment=str(name), gamma=gamma, callback=lambda run: run.log("my/x", value))  # noqa: B023
    capsys.readouterr()
    assert sf_core.main(["report", "train_dir", "--metric=my/x"]) == 0
    assert re.findall(r"^ +\d +(\S+)", capsys.readouterr().out, re.M) == ["1.00", "nan", "nan"]


def test_an_env_whose_episodes_never_end_has_no_score():
    result = train_quickly(lambda: Wage(length=10**9), 256)
    assert result.mean_reward is None and result.env_steps == 256


@pytest.mark.parametrize(
    ("wanted", "trained", "length", "episodes"),
    [(None, 1000, 10, 20), (None, 1000, 500, 10), (None, 10**6, 1000, 50), (None, 10, 5000, 5), (3, 10**6, 1, 3)],
)
def test_long_episodes_are_scored_fewer_times(wanted, trained, length, episodes):
    assert episodes_to_score(wanted, trained, length) == episodes


@pytest.mark.parametrize(
    ("env", "flags", "shaped"),
    [
        (Wage, {"env_wrappers": ["ClipReward(-1, 1)"]}, 7),
        (Wage, {"env_wrappers": ["test_scores:Bonus", "ClipReward(0, 50)"]}, 350),
        (Wage, {"env_wrappers": ["ClipReward(-1, 1)"], "env_agents": 4}, 7),
        (clipped, {"env_agents": 4}, 7),
        (lambda: wrappers.MaxAndSkipObservation(clipped(), 2), {}, 7),
        (lambda: Bonus(wrappers.RecordEpisodeStatistics(Wage())), {}, 721),
        (lambda: wrappers.NormalizeReward(Wage()), {}, 21),
        (lambda: wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Wage] * 4), -1, 1), {}, 7),
        (
            lambda: wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Wage] * 4, autoreset_mode="SameStep"), 0, 2),
            {},
            14,
        ),
        (lambda: gym.vector.SyncVectorEnv([clipped] * 4, autoreset_mode="Disabled"), {}, 7),
        (lambda: gym.vector.AsyncVectorEnv([clipped] * 2), {"num_envs_per_worker": 1}, 7),
        (lambda: gym.vector.AsyncVectorEnv([lambda: Halved(Wage())] * 2), {"num_envs_per_worker": 1}, 10.5),
        (lambda: scale_rewards(Wage()), {}, 210),
        (lambda: scale_rewards(Wages(list)), {}, 210),
        (lambda: scale_rewards(Wages(np.array)), {}, 210),
        (lambda: scale_rewards(Wages(torch.tensor)), {}, 210),
    ],
)
def test_rewards_that_are_changed_for_learning_change_no_score(env, flags, shaped):
    result = train_quickly(env, 1024, **flags)
    assert result.mean_reward == result.training_reward == 21
    assert curve("score/shaped_reward") == [pytest.approx(shaped)]


@pytest.mark.parametrize(
    ("env", "flags", "returns"),
    [
        (lambda: ClipRewardParallelV1(Relay()), {}, {(2, 2), (10, 5), (27, 9), (16, 4)}),
        (
            Relay,
            {"env_wrappers": ["pettingzoo.utils.wrappers:ClipRewardParallelV1"]},
            {(2, 2), (10, 5), (27, 9), (16, 4)},
        ),
        (lambda: ClipRewardV1(Salaries()), {}, {(6, 2), (10, 2)}),
        (lambda: conversions.turn_based_aec_to_parallel(ClipRewardV1(Salaries())), {}, {(6, 2), (10, 2)}),
        (lambda: conversions.aec_to_parallel(ClipRewardV1(Salaries())), {}, {(6, 2), (10, 2)}),
        (
            lambda: ClipRewardV1(conversions.parallel_to_aec(conversions.aec_to_parallel(Salaries()))),
            {},
            {(6, 2), (10, 2)},
        ),
        (
            lambda: conversions.parallel_to_aec(ClipRewardParallelV1(conversions.aec_to_parallel(Salaries()))),
            {},
            {(6, 2), (10, 2)},
        ),
    ],
)
def test_each_agent_of_a_game_is_scored_beneath_its_reward_wrappers(env, flags, returns):
    result = train_quickly(env, 1024, **flags)
    scores, shaped = zip(*returns, strict=True)
    assert (result.mean_reward, curve("score/shaped_reward")) == (np.mean(scores), [np.mean(shaped)])
    assert (curve("reward/reward_min")[-1], curve("reward/reward_max")[-1]) == (min(scores), max(scores))


def test_many_workers_draw_the_curve_of_the_mean_episode():
    class Lottery(Wage):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.length = self.np_random.choice([2, 40])
            return result

    flags = {"num_workers": 4, "num_envs_per_worker": 32, "stats_avg": 128, "decorrelate_envs_on_one_worker": False}
    train_quickly(Lottery, 12_000, serial_mode=False, num_epochs=1, **flags)
    # The mean length is 21, with a standard error of 1.7. Those that end first have a length of 2.
    assert len(lengths := curve("len/len")) > 10 and min(lengths) > 14 and max(lengths) < 28


def test_ales_vector_env_is_scored_in_points_and_learned_from_in_signs():
    flags = {
        "env_agents": 2,
        "num_envs_per_worker": 1,
        "score_episodes": 2,
        "encoder_conv_architecture": "convnet_tiny",
    }
    result = train_quickly("ALE/SpaceInvaders-v5", 1280, num_epochs=1, **flags)
    (hits,) = curve("score/shaped_reward")
    assert hits > 0 and result.mean_reward >= 5 * hits and max(curve("train/reward_max")) == 1


class Duel(Salaries):
    """Each is paid what a random opponent plays, which it draws from a space."""

    def __init__(self):
        self.spaces = {agent: gym.spaces.Discrete(100) for agent in self.possible_agents}

    def action_space(self, agent):
        return self.spaces[agent]

    def move(self, agent, action):
        self.rewards[agent] = int(self.action_space(agent).sample())
        return self.moves == 4


def paid_at_random():
    actions = gym.spaces.Discrete(100)
    return wrappers.FlattenObservation(Strict(gym.spaces.Box(0, 1, (2, 2)), actions, lambda action: actions.sample()))


@pytest.mark.parametrize(("env", "flags"), [(paid_at_random, {}), (paid_at_random, {"env_agents": 3}), (Duel, {})])
def test_a_seed_repeats_an_env_that_draws_from_its_spaces(env, flags):
    runs = [
        train_quickly(env, 512, experiment=name, seed=seed, **flags)
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    ]
    first, same, other = ((run.training_reward, run.mean_reward) for run in runs)
    one, again = (checkpoints(run=run.run_dir)[-1]["model"] for run in runs[:2])
    assert first == same != other and all(one[name].equal(again[name]) for name in one)


@pytest.mark.parametrize("flags", [{}, {"num_workers": 3, "inference": "worker"}, {"env_agents": 64}])
def test_a_seed_repeats_the_weights_the_curves_and_the_score(flags):
    runs = [sf_core.train("CartPole-v1", train_for_env_steps=12_000, seed=3, experiment=name, **flags) for name in "ab"]
    one, other = (checkpoints(run=run.run_dir)[-1]["model"] for run in runs)
    assert all(one[name].equal(other[name]) for name in one) and runs[0].mean_reward == runs[1].mean_reward
    assert curve("reward/reward", runs[0].run_dir) == curve("reward/reward", runs[1].run_dir) != []


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"seed": None}, "no --seed"),
        ({"train_for_seconds": 60}, "in seconds"),
        ({"num_policies": 2}, "several policies"),
    ],
)
def test_a_run_that_cannot_repeat_says_so(flags, reason, capsys):
    train_quickly(Wage, 256, **flags)
    assert re.search(f"will not repeat exactly, because .*{reason}", capsys.readouterr().out)


def test_the_curves_and_the_window_carry_on_through_a_resume():
    train_quickly(lambda: Wage(length=20), 2048, experiment="mine")
    episodes = curve("reward/episodes", run := Path("train_dir/mine"))
    train_quickly(lambda: Wage(length=20), 2304, experiment="mine")
    assert curve("reward/episodes", run)[len(episodes)] >= episodes[-1] > 10


def test_lost_points_leave_the_event_files():
    summaries = Summaries(folder := Path("curves"), 0)
    summaries.write([("x", 1.0, 10), ("x", 2.0, 20)])
    summaries.discard_after(10)
    summaries.close()
    events = [event for path in event_files(folder) for event in read_events(path)]
    assert [event.step for event in events if event.summary.value] == [10]


class Robot(Wage):
    def __init__(self, port):
        super().__init__()
        self.port = Path(port).open("w")  # noqa: SIM115
        fcntl.flock(self.port, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.port.close()


@pytest.mark.parametrize("flags", [{}, {"eval_every_env_steps": 512}, {"algo": "PPO", "serial_mode": True}])
def test_an_env_of_which_one_copy_can_exist_trains_and_is_scored(flags):
    robot = functools.partial(Robot, str(Path("port").absolute()))
    assert sf_core.train(robot, train_for_env_steps=1024, max_restarts=0, **flags).mean_reward == 21
    assert sf_core.evaluate(RUN, 4, env=robot).mean == 21


@pytest.mark.parametrize(("env", "repeats"), [("Pendulum-v1", True), ("CartPole-v1", False)])
def test_every_command_acts_as_the_run_was_scored(env, repeats, capsys):
    import onnxruntime

    train_quickly(env, 256)
    as_scored, likeliest = (
        sf_core.evaluate(RUN, 4, seed=0, num_workers=1, deterministic=each) for each in (None, True)
    )
    assert (as_scored.episodes == likeliest.episodes) == repeats and run_command("export") == 0
    obs = np.repeat(gym.make(env).reset(seed=0)[0][None], 200, 0)
    actions = onnxruntime.InferenceSession(RUN / "policy.onnx").run(None, {"obs": obs})[0]
    assert (np.ptp(actions) < 1e-5) == repeats
