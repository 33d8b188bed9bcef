"""What envs really give and take: the forms of Gymnasium, SuperSuit, Stable-Baselines3 and Sample Factory."""

import collections
import enum
import functools
import json
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from made_up_envs import GOOD, env_with
from running import RUN, curve, run_command, train_quickly
from toy_envs import Recall, Steady, Strict

import sf_compat
import sf_core
from sf_core.config.keywords import decode, encode
from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.infos import episode_record
from sf_core.envs.probe import probe_env


def one_step(make):
    """What the sampler is told of an env's first step."""
    spec = probe_env(make)
    (envs := EnvBatch(spec, 1)).add(make, EnvContext())
    out = StepOutputs.allocate(spec, spec.num_agents)
    return out, envs.step(np.zeros((spec.num_agents, spec.action_columns), np.float32), out), envs


@pytest.mark.parametrize(
    "reward", [2, np.int8(2), np.float16(2), np.array(2.0), np.array([2.0]), [2.0], Fraction(2), torch.ones(1) * 2]
)
def test_a_reward_may_be_any_one_number(reward):
    out, [(_, episode)], _ = one_step(env_with(step=(GOOD, reward, np.array([True]), 0, {})))
    assert (out.rewards[0], out.terminated[0], episode["reward"]) == (2, True, 2)


def test_statistics_may_be_nested_or_arrays():
    extra = {"parts": {"speed": np.float32(1), 7: {"x": True}}, "gaps": [1, 2], "t": torch.tensor([3.0]), "reward": 9}
    info = {"episode_extra_stats": extra | {"none": None, "nan": np.nan}, "episode": {"r": 5, "l": 6, "t": 0.1}}
    assert episode_record(0.5, 4, info | {"is_success": np.True_, "true_objective": np.array([8])}) == {
        **{"reward": 0.5, "len": 4, "true_objective": 8, "is_success": 1, "episode_extra_stats/reward": 9},
        **{"RecordEpisodeStatistics_reward": 5, "RecordEpisodeStatistics_len": 6},
        **{"parts/speed": 1, "parts/7/x": 1, "gaps": 1.5, "t": 3},
    }


def test_the_old_mark_of_a_time_limit_is_a_truncation():
    out, _, _ = one_step(env_with(step=(GOOD + 1, 0.0, True, False, {"TimeLimit.truncated": True})))
    assert (out.terminated[0], out.truncated[0], out.final_obs["obs"][0, 0]) == (False, True, 1)


class Pair(gym.vector.VectorEnv):
    """As SuperSuit's: it declares no mode, resets in the same step, and has a dict for each slot."""

    num_envs, observation_space, action_space = 2, spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    unwrapped = SimpleNamespace(num_agents=2)

    def __init__(self, infos, terminated=(0, 0), truncated=(0, 1)):
        self.result = np.array([[1], [0]], "f"), [1, 2], np.array(terminated, "u1"), np.array(truncated, "u1"), infos

    def reset(self, seed=None, options=None):
        return np.zeros((2, 1), "f"), [{}, {}]

    def step(self, actions):
        assert actions.shape == (2,)
        return self.result


FINALS = np.array([[1], [7]], "f")


@pytest.mark.parametrize(
    "arguments",
    [
        [[{}, {"terminal_observation": FINALS[1], "true_objective": 4}]],
        [({}, {"terminal_observation": FINALS[1], "true_objective": 4, "TimeLimit.truncated": True}), (0, 1), (0, 0)],
        [{"final_observation": FINALS, "true_objective": [0, 4], "time_outs": np.array([0, 1])}, (0, 1), (0, 0)],
        [{"final_obs": [None, FINALS[1]], "final_info": [None, {"true_objective": 4}]}],
    ],
)
def test_a_batchs_final_observations_and_infos_in_each_convention(arguments):
    out, finished, envs = one_step(lambda: Pair(*arguments))
    assert (out.truncated.tolist(), out.terminated.any(), out.final_obs["obs"][1, 0]) == ([False, True], False, 7)
    assert finished == [(1, {"reward": 2, "len": 1, "true_objective": 4})]
    envs.step(np.zeros((2, 1), np.float32), out)
    assert out.valid.all()  # the step after an end is no filler


class Arena:
    """Sample Factory's conventions, with num_envs if it is as Godot's. Each agent is paid for naming its cue."""

    num_agents, observation_space = 4, spaces.Dict(obs=spaces.Box(0, 1, (1,)))
    action_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(2)])

    def __init__(self, form, as_godot):
        self.form, self.infos = form, [{}] * 4 if as_godot or form is list else {}
        vars(self).update({"num_envs": 4} if as_godot else {})

    def reset(self, seed=None):
        self.cues = np.random.randint(2, size=4)
        seen = self.cues[:, None].astype("f")
        return [{"obs": each} for each in seen] if self.form is list else {"obs": self.form(seen)}, self.infos

    def step(self, actions):
        named = np.array([each[1] for each in actions]) if self.form is list else actions[1]
        assert isinstance(named, torch.Tensor) == (self.form is torch.tensor)
        rewards = (np.array(named.tolist()) == self.cues).astype(float)
        return self.reset()[0], rewards, np.ones(4, bool), np.zeros(4, int), self.infos


@pytest.mark.parametrize(
    ("form", "as_godot"), [(list, True), (np.array, True), (np.array, False), (torch.tensor, False)]
)
def test_a_scripts_agents_learn_from_lists_or_batches_and_its_handlers_see_them(form, as_godot, monkeypatch):
    monkeypatch.setitem(sf_compat.envs.REGISTERED, "arena", lambda *_: Arena(form, as_godot))
    flags = (
        "--env=arena --serial_mode=True --num_workers=1 --use_rnn=False --encoder_mlp_layers 16 --rollout=8 --seed=1"
    )
    flags += f" --batch_size=64 --learning_rate=0.01 --train_for_env_steps=4000 --batched_sampling={form is not list}"
    _, runner = sf_compat.make_runner(sf_compat.parse_full_cfg(sf_compat.parse_sf_args([])[0], flags.split()))
    rewards = []
    runner.register_episodic_stats_handler(lambda _, message, policy: rewards.append(message["episodic"]["reward"]))
    assert runner.run() == sf_compat.ExperimentStatus.SUCCESS and curve("reward/reward")[-1] > 0.9
    assert list(runner.policy_avg_stats["reward"][0]) == rewards[-100:] and len(rewards) > 1000


def test_the_small_helpers_of_a_script():
    def old(kind, **members):
        return type(kind, (), members)()

    box = old("Box", low=np.zeros(2, "f"), high=np.ones(2, "f"), shape=(2,), dtype=np.float32)
    nested = old("Dict", spaces={"z": old("Discrete", n=3), "a": old("Tuple", spaces=[box, spaces.MultiBinary(2)])})
    converted = sf_compat.convert_space(nested)
    assert list(converted.items()) == [
        ("z", spaces.Discrete(3)),
        ("a", spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)])),
    ]
    assert sf_compat.calc_num_elements(torch.nn.Conv2d(3, 5, 3), (3, 8, 6)) == 5 * 6 * 4
    assert [sf_compat.str2bool(each) for each in ("TRUE", "false", True)] == [True, False, True]


ARGUMENTS = {
    "goal": (3, [4, (5,)]),
    "pay": {1: 2.0, (0, 1): {"a": None}},
    "walls": frozenset({(0, 1), (2, 2)}),
    "grid": np.arange(6, dtype=np.int16).reshape(2, 3),
    "others": [np.float32(0.5), np.uint8, np.dtype("f"), b"\0a", range(1, 9, 2), 1j, float("inf"), {7}, Path("maps")],
}


def test_env_kwargs_reach_the_env_as_given_in_training_and_in_playback():
    def make(**given):
        assert repr(given) == repr(ARGUMENTS)
        return Steady()

    train_quickly(make, 1, env_kwargs=ARGUMENTS, serial_mode=False, num_workers=1)
    assert sf_core.main(["enjoy", "--max_num_episodes=1"], env=make) == 0
    assert repr(decode(json.loads(json.dumps(encode(encode(ARGUMENTS)))))) == repr(ARGUMENTS)


def test_env_kwargs_that_cannot_be_saved_as_they_are_are_refused():
    subclasses = collections.namedtuple("Point", "x y")(1, 2), enum.IntEnum("Level", "LOW").LOW
    for value in (*subclasses, print, np.array([None]), {"$type": "array", "value": ["O", [1], [0]]}):
        with pytest.raises(sf_core.UsageError, match=r"lambda: MyEnv|is malformed"):
            train_quickly(lambda a: Steady(), 1, env_kwargs={"a": value}, experiment="other")


class Factories:
    @staticmethod
    def make(render_mode):
        return Recall(render_mode)

    def __call__(self, **arguments):
        return Recall(**arguments)


@pytest.mark.parametrize("env", [f"{__name__}:Factories.make", "Mine-v0", Factories(), functools.partial(Recall)])
def test_a_factory_of_any_form_trains_and_records(env, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", Factories().__call__))
    train_quickly(env, 1)
    assert sf_core.main(["enjoy", "--save_video", "--max_num_episodes=1"], env=env) == 0
    assert (RUN / "replay.mp4").stat().st_size


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda config: None, "argument: 'config'. Name its"),
        ("envs/mine.py:make", "module's name"),
        (".a:b", "module's"),
    ],
)
def test_a_factory_that_cannot_be_called_gets_one_line(env, message):
    with pytest.raises(sf_core.UsageError, match=message):
        train_quickly(env, 1)


@pytest.mark.parametrize("flags", [{}, {"env_agents": 3}, {"num_policies": 2}])
def test_envs_that_are_alive_together_have_different_indices(flags):
    alive, most = [], []

    class Numbered(Steady):
        def __init__(self):
            super().__init__()
            index = sf_core.env_context().env_index
            assert index not in alive
            self.close = functools.partial(alive.remove, index)
            alive.append(index), most.append(len(alive))

    train_quickly(Numbered, 1, num_envs_per_worker=2, eval_every_env_steps=1, eval_episodes=2, **flags)
    assert max(most) == 2 * flags.get("env_agents", 1) + 2 * flags.get("num_policies", 1)


def test_an_agent_is_played_on_its_batched_env_where_the_single_one_differs(monkeypatch, capsys):
    def batched(num_envs):
        return gym.vector.SyncVectorEnv([Recall] * num_envs)

    spec = gym.envs.registration.EnvSpec("Two-v0", lambda: Strict(spaces.Discrete(5), spaces.Discrete(2)))
    spec.vector_entry_point = batched
    monkeypatch.setitem(gym.registry, "Two-v0", spec)
    train_quickly("Two-v0", 1, env_agents=2, eval_every_env_steps=1, eval_episodes=1)
    assert curve("eval/len") == [4] and run_command("enjoy", max_num_episodes=1) == 0
    assert ", 4 frames" in capsys.readouterr().out
