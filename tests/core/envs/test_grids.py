"""Small images of codes, which are read bit by bit."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from running import RUN, run_command, train_quickly

import sf_core
from sf_core.envs.spec import EnvSpec


class Codes(gym.Env):
    """Pays 1 for saying whether the code in the corner is odd."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=5, codes=8):
        self.observation_space, self.codes = spaces.Box(0, 255, (side, side, 2), np.uint8), codes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.grid = np.full(self.observation_space.shape, self.codes - 1, np.uint8)
        self.grid[0, 0, 0] = self.np_random.integers(self.codes)
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == self.grid[0, 0, 0] % 2), True, False, {}


class Flat(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        assert shapes == {"obs": (2, 5, 5)}

    def forward(self, obs):
        return obs["obs"].flatten(1)


@pytest.mark.parametrize(("dtype", "code", "rest"), [(np.uint8, 201, 25), (np.int16, -7, -1)])
def test_a_code_becomes_three_bits_and_what_is_left(dtype, code, rest):
    spec = EnvSpec(spaces.Box(0, 9, (1, 2), dtype), spaces.Discrete(2), grid_keys=("obs",))
    grid, expected = np.array([[6, code]], dtype), [0, 1, 1, 0, 1, 0, 0, rest]
    assert spec.read(grid, {})["obs"].tolist() == expected
    assert spec.read([grid] * 3, {}, (3,))["obs"].tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("arguments", "flags", "keys"),
    [
        ({}, {}, ["obs"]),
        ({"codes": 17}, {}, []),
        ({"codes": 2}, {}, []),
        ({"side": 17}, {}, []),
        ({"side": 17}, {"grid_keys": "obs"}, ["obs"]),
        ({}, {"grid_keys": []}, []),
        ({}, {"preset": "basic"}, []),
        ({}, {"encoder_conv_mlp_layers": 8, "grid_keys": []}, []),
        ({}, {"encoder": Flat}, []),
    ],
)
def test_which_images_are_taken_for_grids(arguments, flags, keys, capsys):
    train_quickly(Codes, 1, env_kwargs=arguments, **flags)
    assert json.loads((RUN / "config.json").read_text())["grid_keys"] == keys
    assert ("grid of codes" in capsys.readouterr().out) == bool(keys)


def test_an_agent_tells_neighbouring_codes_apart_and_is_resumed_evaluated_and_loaded_with_its_grid():
    train_quickly(Codes, 1024)
    assert train_quickly(Codes, 4096, eval_every_env_steps=4096, eval_deterministic=True).eval_reward == 1
    assert sf_core.evaluate(RUN, 20, env=Codes, deterministic=True).mean == 1
    grids = np.full((8, 5, 5, 2), 7, np.uint8)
    grids[:, 0, 0, 0] = range(8)
    assert sf_core.load_policy(RUN).act(grids, deterministic=True)[0].tolist() == [0, 1] * 4


def test_floats_cannot_be_a_grid(capsys):
    assert run_command("train", env="CartPole-v1", serial_mode=True, grid_keys="obs") == 2
    assert "not an observed array of integers" in capsys.readouterr().err
