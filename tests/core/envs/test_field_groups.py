"""The flat layout of vector observations, against reading and modelling each key by itself."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from running import RUN, checkpoints, train_quickly

import sf_core
from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault
from sf_core.models.actor_critic import ActorCritic

STATISTICS = "obs_normalizer.running_mean_std.running_mean_std"


def random_space(rng, depth=2):
    if depth == 2 or (depth and rng.random() < 0.2):
        parts = [random_space(rng, depth - 1) for _ in range(rng.randint(2, 9))]
        names = rng.sample("abcdefghij", len(parts))
        return spaces.Tuple(parts) if rng.random() < 0.3 else spaces.Dict(list(zip(names, parts, strict=True)))
    dtype = rng.choice([np.float32, np.float64, np.uint8, np.int64])
    box = spaces.Box(0, 9, rng.choice([(), (1,), (2,), (2, 2)]), dtype)
    discrete = spaces.Discrete(rng.randint(1, 4), start=rng.randint(-2, 2))
    return rng.choice([box, box, discrete, spaces.MultiDiscrete([2, rng.randint(2, 4)]), spaces.MultiBinary(2)])


@pytest.mark.parametrize("seed", range(30))
def test_each_key_has_the_numbers_that_gymnasium_flattens_it_to(seed):
    (space := random_space(random.Random(seed))).seed(seed)
    spec = EnvSpec(space, spaces.Discrete(2))
    samples = [space.sample() for _ in range(3)]
    of_batch = spec.by_field(spec.read(concatenate(space, samples, create_empty_array(space, 3)), {}, (3,), source="x"))
    of_first = spec.by_field(spec.read(samples[0], {}))
    assert len(spec.inputs) <= 2  # There is one array for floats, and one for bytes.
    for field in spec.fields:
        expected = [spaces.flatten(field.space, field.find(sample)) for sample in samples]
        np.testing.assert_allclose(of_batch[field.key], expected, rtol=1e-6)
        np.testing.assert_allclose(of_first[field.key], expected[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.zeros(3)}, r"'b' has shape \(3,\)"),
        ({"a": np.zeros(1), "b": np.zeros(3)}, r"'a' has shape \(1,\)"),
        ({"a": np.zeros((2, 1)), "b": np.zeros((2, 1))}, r"'a' has shape \(2, 1\)"),
        ({"b": np.array([0, np.inf])}, "'b' here holds NaN or infinity"),
        ({"b": "up"}, "'b' here is 'up'"),
        ({"d": 3}, "'d' is 3, which is not in"),
        ({"d": 0.5}, "'d' here has dtype float64"),
        ({"b": ...}, "lacks 'b'"),
    ],
)
def test_a_fault_names_its_key(change, message):
    pair = spaces.Box(-1, 1, (2,))
    spec = EnvSpec(spaces.Dict(a=pair, b=pair, c=spaces.Discrete(4), d=spaces.Discrete(3)), spaces.Discrete(2))
    obs = {"a": np.zeros(2), "b": np.zeros(2), "c": 3, "d": 2} | change
    with pytest.raises(EnvFault, match=message):
        spec.read({key: value for key, value in obs.items() if value is not ...}, {}, source="here")


def test_the_mlp_reads_its_keys_in_their_order_whichever_group_holds_them():
    one = spaces.Box(-9, 9, (1,))
    space = spaces.Dict(a=one, b=spaces.Discrete(2), c=one, d=one, e=one)
    config = ModelConfig(normalize_input_keys=("c",), critic_obs_keys=("d",), encoder_mlp_layers=(3,))
    model = ActorCritic(EnvSpec(space, spaces.Discrete(2)), config)
    model.normalizers["c"].update(torch.tensor([[1.0], [3.0], [5.0]]))
    seen = []
    model.network.first_trunk.encoder.fields[0].layers.register_forward_pre_hook(lambda _, given: seen.append(*given))
    raw = {"a": [[5.0]], "b": [1], "c": [[7.0]], "d": [[8.0]], "e": [[-6.0]]}
    obs = {key: torch.tensor(array).float() for key, array in model.spec.read(raw, {}, (1,)).items()}
    model.step(obs, torch.zeros(1, 0), torch.zeros(1, dtype=torch.bool))
    assert seen[0].tolist() == [[5, 0, 1, (7 - 3) / 2, -6]]


class Gauges(gym.Env):
    """Each key reads its own number, give or take 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, faulty_step=None, **centres):
        self.observation_space = spaces.Dict({key: spaces.Box(-99, 99, (2,)) for key in centres})
        self.centres, self.faulty_step = centres, faulty_step

    def observe(self):
        obs = {key: np.float32(centre + self.np_random.uniform(-1, 1, 2)) for key, centre in self.centres.items()}
        return obs | ({"high": np.float32([0, np.nan])} if self.steps == self.faulty_step else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps == 9, False, {}


def test_a_checkpoint_has_each_keys_own_statistics_and_a_warm_start_keeps_those_that_it_knows():
    def model_reading(shapes):
        return Reader()

    class Reader(torch.nn.Module):
        def forward(self, obs):
            return obs["high"]

    train_quickly(lambda: Gauges(high=20, low=-10), 512, encoder=model_reading, decoder_mlp_layers=8)
    wider = {"encoder": model_reading, "warm_start": RUN, "experiment": "wider"}
    train_quickly(lambda: Gauges(high=20, in_between=5, low=-10), 256, **wider)
    weights = checkpoints(run=RUN.with_name("wider"))[-1]["model"]
    for key, centre, count in (("high", 20, 768), ("in_between", 5, 256), ("low", -10, 768)):
        assert weights[f"{STATISTICS}.{key}.running_mean"].tolist() == pytest.approx([centre] * 2, abs=0.2)
        assert weights[f"{STATISTICS}.{key}.count"].tolist() == [count]


def test_a_run_that_groups_its_keys_in_another_way_plays_as_it_does_at_home():
    def make():
        return Gauges(high=20, low=-10)

    train_quickly(make, 256)
    other = train_quickly(make, 256, experiment="other", normalize_input_keys=["low"], seed=2).run_dir
    at_home = sf_core.evaluate(other, 6, seed=0, env=make, num_workers=1)
    assert sf_core.evaluate(RUN, 6, seed=0, env=make, num_workers=1, players=[other]).episodes == at_home.episodes


def test_nan_in_a_step_names_its_key():
    with pytest.raises(sf_core.RunError, match="NaN or infinity as its observation 'high'"):
        train_quickly(lambda: Gauges(5, flat=0, high=20), 256, max_restarts=0, decorrelate_envs_on_one_worker=False)
