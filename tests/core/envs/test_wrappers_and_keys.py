"""Real envs without glue code: wrappers by name, chosen keys, and keys for the critic alone."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from running import RUN, curve, run_command, train_quickly
from torch import nn
from toy_envs import Strict

import sf_core
from sf_core.settings.loading import load_settings
from sf_core.settings.sharing import shared_settings

STEADY = "toy_envs:Steady-v0"
MINE = """
import gymnasium as gym
def scaled(env, by, note=""):
    return gym.wrappers.TransformReward(env, lambda reward: by * reward)
"""


@pytest.mark.parametrize("vector", [None, 2])
def test_wrappers_apply_in_order_in_training_evaluation_and_playback(vector):
    Path("my_wrappers.py").write_text(MINE)
    wrappers = ["my_wrappers:scaled(10)", "ClipReward(max_reward=4)", "gymnasium.wrappers.FrameStackObservation(3)"]
    wrappers += ["my_wrappers.scaled(by=0.5)"]
    result = train_quickly(STEADY, 256, env_wrappers=wrappers, env_agents=vector, eval_every_env_steps=256)
    assert result.mean_reward == result.eval_reward == 5 and curve("eval/shaped_reward") == [10]
    assert sf_core.load_policy(RUN).observation_space.shape == (3, 1)
    with pytest.raises(sf_core.UsageError, match=r"import a Python module.*type --env_wrappers 'my_wrappers:scaled"):
        sf_core.evaluate(shutil.copytree(RUN, "copy"), 1, env=STEADY)
    assert sf_core.evaluate(RUN, 1).episodes[0]["shaped_reward"] == 10


def test_gymnasiums_own_wrappers_apply_again_unasked_even_in_a_video():
    wrappers = ["AddRenderObservation", "ReshapeObservation((400, 1800))", "TimeLimit(3)"]
    flags = {"env_kwargs": {"render_mode": "rgb_array"}, "batch_size": 8, "num_envs_per_worker": 1, "num_epochs": 1}
    flags |= {"encoder_conv_mlp_layers": 2, "encoder_conv_architecture": "convnet_tiny"}
    assert train_quickly("CartPole-v1", 16, env_wrappers=wrappers, **flags).mean_reward == 3
    assert b"avc1" in sf_core.record_video(RUN).read_bytes()


@pytest.mark.parametrize(
    "wrapper", ["RecordVideo('videos')", "TimeLimit(('/etc/passwd',))", "TimeLimit(x={'a': b'/'})"]
)
def test_a_saved_wrapper_may_not_name_a_file_and_its_path_is_not_shared(wrapper):
    train_quickly("CartPole-v1", 256)
    config = RUN / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"env_wrappers": ["TimeLimit(9)", wrapper]}))
    with pytest.raises(sf_core.UsageError, match="may name a file"):
        sf_core.evaluate(RUN)
    first, second = shared_settings(load_settings({}, "read")).values["env_wrappers"]
    assert first == "TimeLimit(9)" and second.endswith("('<withheld>')")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_wrappers": "FrameStack(4)"}, "Did you mean FrameStackObservation"),
        ({"env_wrappers": "TimeLimit(open('made', 'w'))"}, "Write each as Name or module:Name"),
        ({"env_wrappers": "TimeLimit(1)(2)"}, "Write each as Name or module:Name"),
        ({"env_wrappers": "nowhere:Wrapper"}, "cannot be imported"),
        ({"env_wrappers": "TimeLimit"}, "missing 1 required positional argument"),
        ({"env_wrappers": "ClipAction"}, "ClipAction does not fit this env"),
        ({"obs_keys": "image"}, "since the observation is no Dict"),
        ({"env": "minigrid:MiniGrid-Empty-5x5-v0", "obs_keys": "picture"}, "Choose from: direction image mission"),
        ({"env": "minigrid:MiniGrid-Empty-5x5-v0", "obs_keys": "image", "critic_obs_keys": "x"}, "names 'x'"),
        ({"env": "minigrid:MiniGrid-Empty-5x5-v0", "obs_keys": "image", "critic_obs_keys": "image"}, "actor nothing"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, capsys):
    assert run_command("train", **{"env": "CartPole-v1", "serial_mode": True} | flags) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not list(Path().iterdir())


def test_a_key_of_no_fixed_size_is_refused_with_the_others_names():
    space = spaces.Dict(size=spaces.Discrete(2), words=spaces.Text(5))
    with pytest.raises(sf_core.UsageError, match="--obs_keys size"):
        train_quickly(lambda: Strict(space, spaces.Discrete(2)), 1)


@pytest.mark.parametrize(("vector", "keys"), [(None, []), (2, []), (None, ["image", "direction"])])
def test_minigrid_trains_without_its_mission_and_the_policy_takes_whole_observations(vector, keys, capsys):
    name = "minigrid:MiniGrid-Empty-5x5-v0"
    train_quickly(name, 256, obs_keys=keys, env_agents=vector, num_envs_per_worker=2)
    assert not capsys.readouterr().err  # the mission is always the same
    obs, _ = (env := gym.make(name)).reset(seed=0)
    for policy in (sf_core.load_policy(RUN), sf_core.load_policy(RUN, observation_space=env.observation_space)):
        assert set(policy.observation_space) == {"image", "direction"} and policy.act(obs)[0] in env.action_space
    assert next(sf_core.collect(RUN, env=name, num_envs=1, rollout=2)).obs.keys() == {"image", "direction"}


class Wind(gym.Env):
    """Pays 1 for repeating the cue, plus the wind, which is 0 or 10. A real robot cannot measure the wind."""

    action_space = spaces.Discrete(2)

    def __init__(self, is_real=False):
        parts = {"cue": spaces.Discrete(2), "wind": spaces.Box(0, 10, (1,))}
        self.observation_space = spaces.Dict({key: parts[key] for key in parts if key == "cue" or not is_real})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.wind = self.np_random.integers(2, size=2) * [1, 10]
        whole = {"cue": self.cue, "wind": np.float32([self.wind])}
        self.obs = {key: whole[key] for key in self.observation_space}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.wind + (action == self.cue)), True, False, {"is_success": action == self.cue}


class EveryInput(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = nn.Linear(2, 16)

    def forward(self, obs):
        (only,) = obs.values()
        return self.layer(only).tanh()


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"compile": "on", "actor_critic_share_weights": True},
        {"use_rnn": True, "rnn_size": 16, "actor_critic_share_weights": True, "encoder": EveryInput},
    ],
    ids=["separate", "shared", "recurrent"],
)
def test_the_critic_knows_what_only_its_key_tells_and_the_actor_does_without(model):
    flags = {"critic_obs_keys": "wind", "learning_rate": 3e-3, "eval_every_env_steps": 10**6, **model}
    result = train_quickly(Wind, 8192, eval_env=lambda: Wind(is_real=True), **flags)
    code = {"encoder": model.get("encoder")}
    policy = sf_core.load_policy(RUN, seed=0, **code)
    calm, windy = ({"cue": 1, "wind": np.float32([wind])} for wind in (0, 10))
    assert [policy.value(calm), policy.value(windy)] == pytest.approx([1, 11], abs=1) and result.success_rate > 0.9

    draws = []
    for obs in (calm, windy, {"cue": 1}):
        actions, state = sf_core.load_policy(RUN, seed=0, **code).act([obs] * 50)
        draws.append((actions.tolist(), state.tolist()))
    assert draws[0] == draws[1] == draws[2]
    with pytest.raises(sf_core.UsageError, match="'wind'"):
        policy.value({"cue": 1})
    score = sf_core.evaluate(RUN, 20, env=lambda: Wind(is_real=True), deterministic=True, num_workers=1, **code)
    assert score.success_rate == 1

    if "compile" not in model:
        assert sf_core.main(["export", str(RUN)], **code) == 0
        session = onnxruntime.InferenceSession(RUN / "policy.onnx")
        inputs = {"cue": np.array([0, 1])} | ({"rnn_states": np.zeros((2, 16), np.float32)} if model else {})
        assert {each.name for each in session.get_inputs()} == inputs.keys()
        assert session.run(None, inputs)[0].tolist() == [0, 1]
