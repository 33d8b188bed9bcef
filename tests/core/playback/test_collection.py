"""Trajectories from a trained policy."""

import itertools
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from running import RECALL, RUN, train_quickly
from toy_envs import Counter, Strict

import sf_core


def joined(batches, name):
    return np.concatenate([getattr(batch, name) for batch in batches])


def test_batches_hold_what_the_env_gave_and_took_and_carry_on_from_each_other():
    train_quickly(Counter, 1, learning_rate=0)
    batches = list(itertools.islice(sf_core.collect(RUN, env=Counter, num_envs=6, rollout=4, seed=1), 3))
    obs, next_obs, actions = (joined(batches, name) for name in ("obs", "next_obs", "actions"))
    assert obs.shape == (12, 6, 2) and len(set(obs[0, :, 0])) == 6
    assert (obs[..., 1].T == [0, 1, 2] * 4).all() and (next_obs[..., 1].T == [1, 2, 3] * 4).all()
    assert set(actions.flat) == {-1, 0, 1} and (joined(batches, "rewards") == actions).all()
    terminated, truncated = joined(batches, "terminated"), joined(batches, "truncated")
    assert ((terminated ^ truncated) == (next_obs[..., 1] == 3)).all() and terminated.any() and truncated.any()
    assert joined(batches, "log_probs") == pytest.approx(np.full((12, 6), -np.log(3)), abs=0.1)
    assert batches[0].values[1, 2] == pytest.approx(sf_core.load_policy(RUN).value(obs[1, 2]), abs=1e-5)


def test_a_policy_keeps_its_memory_and_a_seed_repeats_it(recall_run):
    first, again, other = (next(sf_core.collect(recall_run, env=RECALL["env"], seed=seed)) for seed in (1, 1, 2))
    assert first.rewards[first.terminated].mean() > 0.9
    assert (first.actions == again.actions).all() and (first.obs != other.obs).any()


def test_nested_spaces_keep_their_structure():
    screen = spaces.Box(0, 255, (3, 8, 9), np.uint8)

    def make():
        return Strict(spaces.Dict(a=screen, b=spaces.Discrete(4)), spaces.Tuple([spaces.Box(10, 20, (2,))]))

    train_quickly(make, 1)
    batch = next(sf_core.collect(RUN, env=make, num_envs=2, rollout=5))
    assert (batch.obs["a"].shape, batch.obs["a"].dtype, batch.obs["b"].shape) == ((5, 2, 3, 8, 9), np.uint8, (5, 2))
    assert batch.actions[0].shape == (5, 2, 2) and batch.actions[0].min() >= 10


def test_mistakes_are_refused():
    with pytest.raises(sf_core.UsageError, match="There is no run"):
        sf_core.collect("nowhere")
    train_quickly("CartPole-v1", 1)
    with pytest.raises(sf_core.UsageError, match="a single env"):
        sf_core.collect(RUN, env=lambda: gym.make_vec("CartPole-v1", 2))


@pytest.mark.parametrize("part_batches", [1, 3, 256])
def test_a_data_set_that_is_written_in_parts_has_whole_episodes_and_gives_the_batches_back(part_batches, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setattr("sf_core.imitation.writing.PART_BATCHES", part_batches)

    def make():
        env = gym.make("CartPole-v1", max_episode_steps=25)
        space = spaces.Dict(cart=(pair := spaces.Box(-9, 9, (2,))), pole=spaces.Tuple([pair, spaces.Discrete(2)]))
        return gym.wrappers.TransformObservation(env, lambda x: {"cart": x[:2], "pole": (x[2:], int(x[2] > 0))}, space)

    train_quickly(make, 1)
    flags = {"env": make, "num_envs": 3, "rollout": 4, "steps": 230, "seed": 1}
    played = list(sf_core.collect(RUN, **flags))
    saved = sf_core.collect(RUN, **flags, save_to="poles-v0")
    np.testing.assert_equal([vars(batch) for batch in saved], [vars(batch) for batch in played])

    carts = np.concatenate([batch.obs["cart"] for batch in played])
    terminated, truncated = joined(played, "terminated"), joined(played, "truncated")
    expected = []
    for env in range(3):
        ends = [*(terminated | truncated)[:-1, env].nonzero()[0], len(carts) - 1]
        for before, end in itertools.pairwise([-1, *ends]):
            expected.append((carts[before + 1 : end + 1, env].tolist(), terminated[end, env]))
    data = minari.MinariDataset("poles-v0/data")
    assert sorted((each.observations["cart"][:-1].tolist(), each.terminations[-1]) for each in data) == sorted(expected)
    assert all((each.terminations | each.truncations).nonzero()[0].tolist() == [len(each) - 1] for each in data)
    lengths = [each["total_steps"] for each in data.storage.get_episode_metadata(range(len(data)))]
    assert lengths == [len(each) for each in data] and data.total_steps == 240


def test_ctrl_c_leaves_no_part_of_a_data_set():
    pytest.importorskip("minari")

    class Interrupting(Counter):
        total = 0

        def step(self, action):
            self.total += 1
            if self.total == 500:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    train_quickly(Counter, 1)
    with pytest.raises(KeyboardInterrupt):
        sf_core.collect(RUN, env=Interrupting, num_envs=1, rollout=1, steps=10**6, save_to="data-v0")
    assert [path.name for path in Path().iterdir()] == ["train_dir"]
