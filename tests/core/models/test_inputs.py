"""The built-in model can relate the keys of an observation, and a model with memory sees its last step."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from running import QUICK, RUN, SMALL_SAC, checkpoints, train_quickly
from toy_envs import Counter, Strict
from toy_games import Salaries, Unlike

import sf_core
from sf_core.config.sections import ModelConfig
from sf_core.envs.actions import ActionLayout
from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.demonstrations import RecordedEpisode, Recording, demonstrations_for
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.envs.spaces import ObservationKeys
from sf_core.envs.spec import LAST_ACTION, LAST_REWARD, EnvSpec
from sf_examples.custom_encoder import LayerNormEncoder

BIT, SIGN, PICTURE = spaces.Discrete(2), spaces.Box(-1, 1, (1,)), spaces.Box(0, 255, (6, 6, 1), np.uint8)
BOTH = ModelConfig(use_last_action=True, use_last_reward=True)


class Same(gym.Env):
    """Pays for saying, by the action's sign, whether two keys show the same bit."""

    action_space = SIGN

    def __init__(self, goal):
        self.observation_space = spaces.Dict(goal=goal, state=BIT)

    def shown(self, goal, state):
        space = self.observation_space["goal"]
        return {"goal": space.high if goal else space.low, "state": state}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=2)
        return self.shown(*self.bits), {}

    def step(self, action):
        return self.shown(0, 0), float(action[0]) * (1 if self.bits[0] == self.bits[1] else -1), True, False, {}


@pytest.mark.parametrize(
    ("goal", "steps", "flags"), [(SIGN, 2048, QUICK), (PICTURE, 4096, QUICK), (SIGN, 400, SMALL_SAC)]
)
def test_the_policy_compares_a_state_with_a_goal(goal, steps, flags):
    env = Same(goal)
    sf_core.train(functools.partial(Same, goal), train_for_env_steps=steps, **flags | {"serial_mode": True})
    policy = sf_core.load_policy(RUN)
    actions, _ = policy.act([env.shown(goal, state) for goal in (0, 1) for state in (0, 1)], deterministic=True)
    assert np.sign(actions[:, 0]).tolist() == [1, -1, -1, 1]


@pytest.mark.parametrize(
    ("observed", "flags", "expected"),
    [
        ({"a": SIGN, "b": BIT}, {}, ([], False, ["a+b"])),
        ({"a": SIGN, "b": BIT}, {"preset": "sample_factory", "rnn_size": 8}, ([], False, ["a", "b"])),
        ({"a": SIGN, "b": BIT}, {"use_rnn": True}, ([], True, ["a+b+last action"])),
        ({"a": SIGN, "b": PICTURE, "c": BIT}, {}, ([256], False, ["a+c", "b"])),
        ({"a": PICTURE, "critic": BIT}, {}, ([], False, ["a"])),
        ({"a": SIGN, "b": PICTURE}, {"use_rnn": True, "rnn_size": 8}, ([], False, ["a", "b"])),
        ({"a": PICTURE}, {"use_rnn": True, "rnn_size": 8, "use_last_action": True}, ([], True, ["a", "last action"])),
        ({"obs": SIGN}, {"use_rnn": True, "rnn_size": 8, "encoder": LayerNormEncoder}, ([], False, [])),
    ],
)
def test_the_layout_follows_the_observation(observed, flags, expected):
    train_quickly(lambda: Strict(spaces.Dict(observed), BIT), 1, **flags)
    config = json.loads((RUN / "config.json").read_text())
    names = [name.split(".") for name in checkpoints()[-1]["model"]]
    encoders = sorted({name[2] for name in names if name[1] == "encoders"})
    assert (config["decoder_mlp_layers"], config["use_last_action"], encoders) == expected
    assert not config["use_last_reward"]


def test_an_action_is_read_one_hot_or_as_the_env_got_it():
    layout = ActionLayout(spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(10, 20, (2,)), spaces.MultiBinary(1)]))
    rows = np.float32([[2, -7, 0.5, 0], [0, 0, 1.5, 1]])
    assert layout.as_input(rows).tolist() == [[0, 0, 1, -1, 0.5, 1, 0], [1, 0, 0, 0, 1, 0, 1]]


def stepped(make_env, actions):
    """The outputs of each step of one env, for a model that reads its last action and reward."""
    spec = probe_env(make_env, BOTH)
    envs = EnvBatch(spec, 1)
    envs.add(make_env, EnvContext(seed=0))
    outputs = [StepOutputs.allocate(spec, envs.width) for _ in actions]
    for action, out in zip(actions, outputs, strict=True):
        envs.step(np.full((envs.width, 1), action, np.float32), out)
    return outputs


def last_step(inputs, row=0):
    return [*inputs[LAST_ACTION][row], *inputs[LAST_REWARD][row]]


def three_steps():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=3), lambda reward: 7.0)


def test_the_last_step_is_forgotten_as_an_episode_begins_but_kept_with_its_final_observation():
    outputs = stepped(three_steps, [1, 0, 1, 0])
    assert [last_step(out.obs) for out in outputs] == [[0, 1, 7], [1, 0, 7], [0, 0, 0], [1, 0, 7]]
    assert last_step(outputs[2].final_obs) == [0, 1, 7]


def test_an_agent_that_waits_for_its_turn_keeps_its_own_action_and_reward():
    _, first_again, second_again = stepped(Salaries, [1, 0, 1])
    assert (last_step(first_again.obs, 0), last_step(second_again.obs, 1)) == ([0, 1, 3], [1, 0, 5])


def test_each_kind_of_agent_reads_its_own_actions():
    train_quickly(Unlike, 256, use_rnn=True, rnn_size=8, use_last_reward=True)
    name = "actor_encoder.encoders.obs+last action+last reward.mlp_head.0.weight"
    assert [checkpoints(policy=policy)[-1]["model"][name].shape[1] for policy in (0, 1)] == [3 + 3 + 1, 5 + 5 + 1]


@pytest.mark.parametrize("observations", [3, 4])
def test_a_demonstration_shows_each_step_the_one_before(observations):
    episode = RecordedEpisode(np.zeros((observations, 1), "f"), np.array([1, 0, 1]), np.array([5.0, 6, 7]), True)
    spec = EnvSpec(SIGN, BIT).for_model(BOTH)
    (shown,) = demonstrations_for(spec, ObservationKeys.of(BOTH), Recording([episode]))
    expected = [[0, 0, 0], [0, 1, 5], [1, 0, 6], [0, 1, 7]]
    assert [last_step(shown.obs, row) for row in range(observations)] == expected[:observations]


class Levers(gym.Env):
    """One of two levers pays for four steps, and nothing shows which. Trying one first scores 3.5, and guessing 2."""

    observation_space, action_space = SIGN, BIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.paying = 0, self.np_random.integers(2)
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, "f"), 1e-5 * (action == self.paying), self.steps == 4, False, {}


def test_a_policy_finds_the_paying_lever_from_its_reward_which_act_must_be_given():
    flags = {"use_rnn": True, "use_last_reward": True, "attention_window": 4, "rnn_size": 16}
    assert train_quickly(Levers, 6000, **flags).mean_reward > 3.1e-5
    policy, obs, paying = sf_core.load_policy(RUN), np.zeros((2, 1), "f"), np.array([0, 1])
    first, state = policy.act(obs, deterministic=True)
    rewards = 1e-5 * (first == paying)
    assert policy.act(obs, state, deterministic=True, reward=rewards)[0].tolist() == [0, 1]
    # A vector env gives the reward that ended the episode before, with the first observation of the next.
    assert torch.equal(policy.act(obs, 0 * state, deterministic=True, reward=rewards)[1], state)
    for method in (policy.act, policy.value):
        for reward in (None, 1.0, [1.0, np.nan], ["1", "0"]):
            with pytest.raises(sf_core.UsageError, match="Pass reward="):
                method(obs, state, reward=reward)


def test_a_played_policy_gets_the_inputs_that_it_was_trained_on():
    make_env = functools.partial(gym.make, "Pendulum-v1", max_episode_steps=5)
    train_quickly(make_env, 512, use_rnn=True, use_last_reward=True, policy_head_gain=3)
    batch = next(iter(sf_core.collect(RUN, env=make_env, num_envs=2, rollout=12, deterministic=True)))
    policy, state, reward = sf_core.load_policy(RUN), None, None
    for step in range(12):
        np.testing.assert_allclose(policy.value(batch.obs[step], state, reward=reward), batch.values[step], rtol=1e-4)
        action, state = policy.act(batch.obs[step], state, deterministic=True, reward=reward)
        np.testing.assert_allclose(action, batch.actions[step], atol=1e-5)
        state[batch.truncated[step]], reward = 0, batch.rewards[step]


def test_players_that_read_different_inputs_can_meet():
    for name, flags in {"plain": {}, "mindful": {"use_rnn": True, "rnn_size": 8, "use_last_reward": True}}.items():
        train_quickly(Salaries, 1, experiment=name, **flags)
    score = sf_core.evaluate("train_dir/plain", 2, env=Salaries, players=["train_dir/mindful", "0"], swap_seats=False)
    assert score.mean == 2 * 3


@pytest.mark.parametrize("flag", ["use_last_action", "use_last_reward"])
def test_a_model_without_memory_is_refused_its_last_step(flag):
    with pytest.raises(sf_core.UsageError, match=f"--{flag} is for a model with memory"):
        train_quickly(Counter, 1, **{flag: True})
