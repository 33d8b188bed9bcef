"""The entropy floor, correlated noise and the intrinsic reward."""

import dataclasses
import json
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from random_models import CPU, observed_buffers
from running import RUN, checkpoints, curve, train_quickly
from toy_envs import Steady, Strict

import sf_core
from sf_core.config.sections import ModelConfig, NoiseConfig, RewardConfig
from sf_core.envs.actions import ActionLayout
from sf_core.envs.spec import EnvSpec
from sf_core.learning.batcher import Batcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.ppo.exploration import EpisodeBonus, IntrinsicReward, Novelty, RunBonus, entropy_floor
from sf_core.ppo.flags import ExplorationConfig
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import ActionNoise, Position
from sf_core.sampling.rollout_buffers import RolloutBuffers

VECTORS = EnvSpec(spaces.Box(-9, 9, (3,)), spaces.Discrete(2))
PIXELS = EnvSpec(spaces.Box(0, 255, (48, 64, 3), np.uint8), spaces.Discrete(2))


def test_the_floor_is_a_share_of_what_the_masks_allow_and_of_the_first_deviation():
    actions = ActionLayout(spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (2,)), spaces.Discrete(2)]))
    of_reals = 2 * float(torch.distributions.Normal(0.0, 0.3).entropy())
    assert entropy_floor(actions, 0.5, 0.6, None) == pytest.approx(math.log(8) / 2 + of_reals)
    allowed = np.array([[1, 1, 0, 1, 1, 0], [0, 1, 0, 0, 1, 1]], bool)
    assert entropy_floor(actions, 0.5, 0.6, allowed) == pytest.approx((math.log(3) + math.log(2)) / 4 + of_reals)


@pytest.mark.parametrize("wanted", ["on", "off"])
def test_the_floor_holds_the_entropy_up_until_it_has_fallen(wanted):
    """Action 1 is better by 0.1. That balances a weight of 0.3 (ln 2 - entropy) where the entropy is 0.47."""

    def make_env():
        random = np.random.default_rng(sf_core.env_context().seed)
        return Strict(spaces.Box(0, 1, (1,)), spaces.Discrete(2), lambda action: 0.1 * action + random.normal())

    flags = {"preset": "basic", "learning_rate": 3e-3, "exploration_loss_coeff": 0, "compile": wanted}
    train_quickly(make_env, 10_000, entropy_floor=1, entropy_floor_env_steps=10**9, **flags)
    assert np.mean(curve("train/entropy")[-20:]) == pytest.approx(0.47, abs=0.15)
    train_quickly(make_env, 40_000, entropy_floor_env_steps=10_000, experiment=RUN.name, **flags)
    assert curve("train/entropy")[-1] < 0.25


def test_neither_a_larger_budget_nor_a_warm_start_brings_the_early_exploration_back():
    def saved(run):
        config = json.loads((run.run_dir / "config.json").read_text())
        return [config[name] for name in ("entropy_floor", "entropy_floor_env_steps", "noise_correlation")]

    assert saved(train_quickly("Pendulum-v1", 200)) == saved(train_quickly("Pendulum-v1", 512)) == [0.7, 140, 0.75]
    assert saved(train_quickly("Pendulum-v1", 200, warm_start=RUN, experiment="warm")) == [0, None, 0]


@pytest.mark.parametrize(("version", "correlation"), [(0, 0.8), (50, 0.4), (100, 0.0)])
def test_noise_is_standard_normal_and_correlated_within_an_episode(version, correlation):
    spec = EnvSpec(VECTORS.observation_space, spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]))
    torch.manual_seed(0)
    model, buffers = ActorCritic(spec, ModelConfig(adaptive_stddev=True)), observed_buffers(spec, 4, 4000, 0)
    actor, rows, source = (
        Actor(model, buffers, CPU),
        buffers[0],
        ActionNoise(spec, NoiseConfig(0.8, 100), 0),
    )
    actor.version, rows.episode_starts[3] = version, True
    for step in range(4):
        if step:
            source.correlate(buffers.noise(0), rows, step)
        actor.act([Position(0, step)])
    means, log_stddevs = rows.action_parameters[..., 3:5], rows.action_parameters[..., 5:]
    noise = ((rows.actions[..., 1:] - means) / np.exp(log_stddevs)).reshape(4, -1)
    expected = np.eye(4)
    expected[:3, :3] = correlation ** np.abs(np.arange(3)[:, None] - np.arange(3))
    np.testing.assert_allclose(np.cov(noise), expected, atol=0.05)
    assert set(rows.actions[..., 0].ravel()) == {0, 1, 2}


def rows_for(spec, seed=0):
    buffers = observed_buffers(spec, 16, 32, seed)
    buffers[0].valid[:] = True
    (batcher := Batcher(buffers, 32, CPU)).add(0)
    return batcher.take()[0].trajectories


@pytest.mark.parametrize("spec", [VECTORS, PIXELS], ids=["vectors", "pixels"])
def test_a_rare_observation_earns_most_until_it_is_common_and_a_reset_earns_nothing(spec):
    novelty, rows = Novelty(spec.observations.fields, True, 0), rows_for(spec)
    obs = rows.obs["obs"]
    places = torch.randint(200, (4, *obs.shape[2:]), generator=torch.Generator().manual_seed(0)).to(obs.dtype)
    obs[:] = places[torch.arange(32) % 2]
    obs[5, 0], obs[9, 1], rows.episode_starts[9, 1], rows.valid[2, 2] = places[2], places[3], True, False
    rewards = novelty(rows, range(32), 0.9)
    assert divmod(int(rewards.argmax()), 32) == (4, 0) and rewards[8, 1] == rewards[2, 2] == 0
    assert float(rewards.mean()) == pytest.approx(0, abs=1e-5)
    obs[:, 2:], rows.episode_starts[1] = places[2], True
    obs[5, 1], rows.episode_starts[1:, 1] = places[3], rows.episode_starts[1:, 0]
    obs[:5, 1] = obs[:5, 0]
    rewards = novelty(rows, range(32), 0.9)
    assert rewards[4, 0] < rewards[4, 1] / 2  # each is as new to its episode


def test_the_runs_bonus_is_one_over_the_root_of_the_visits():
    obs = {"obs": torch.eye(3)[[0] * 25 + [1] * 6 + [2]].expand(16, 32, 3)}
    bonuses = RunBonus(VECTORS.observations.fields, True, 0)(obs, torch.ones(16, 32, dtype=torch.bool))
    visits = 16 * torch.tensor([25.0] * 25 + [6.0] * 6 + [1.0], dtype=torch.float64)
    torch.testing.assert_close(bonuses[0], visits**-0.5, rtol=0.02, atol=0)


@pytest.mark.parametrize("block", [4, 32])
def test_the_episodes_bonus_is_one_over_the_visits_of_that_agent_in_that_episode(block, monkeypatch):
    monkeypatch.setattr("sf_core.ppo.exploration.STEPS_PER_BLOCK", block)
    """An agent's trajectories come in any column, and several may share a batch."""
    random, bonus, visits = (
        np.random.default_rng(0),
        EpisodeBonus(VECTORS.observations.fields, True, 0),
        np.zeros((3, 3)),
    )
    bonus.features.standardized = lambda obs, chosen: obs["obs"]
    bonus.features.forward = lambda places, chosen: torch.eye(64, dtype=torch.float64)[places] * chosen[..., None]
    for _ in range(20):
        places, agents = random.integers(3, size=(6, 4)), random.integers(3, size=4).tolist()
        starts, valid, expected = random.random((6, 4)) < 0.15, random.random((6, 4)) < 0.9, np.zeros((6, 4))
        for column, step in np.ndindex(4, 6):
            own, place = visits[agents[column]], places[step, column]
            own *= not starts[step, column]
            own[place] += valid[step, column]
            expected[step, column] = valid[step, column] / (0.3 + own[place])
        actual = bonus({"obs": torch.tensor(places)}, torch.tensor(valid), torch.tensor(starts), agents)
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_an_agent_has_the_same_id_in_each_buffer_of_its_group():
    buffers = RolloutBuffers(VECTORS, 0, rollout=3, width=2, groups=2, per_group=2)
    assert [buffers[each].agent_ids[-1].tolist() for each in range(4)] == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_new_room_earns_the_episodes_bonus_and_turning_on_the_spot_does_not():
    random = torch.Generator().manual_seed(0)
    grey, red = (torch.randint(100, (48, 64, 3), generator=random) + torch.tensor([hue, 0, 0]) for hue in (0, 150))
    views = torch.stack([*(grey.roll(2 * turn, 1) for turn in range(9)), red]).to(torch.uint8)[:, None]
    valid = torch.ones(10, 1, dtype=torch.bool)
    bonuses = EpisodeBonus(PIXELS.observations.fields, True, 0)({"obs": views}, valid, ~valid, [0])[:, 0]
    torch.testing.assert_close(bonuses[:9], 1 / (1.3 + torch.arange(9.0, dtype=torch.float64)), atol=1e-4, rtol=0)
    assert bonuses[9] > 0.6


@pytest.mark.parametrize("spec", [VECTORS, PIXELS], ids=["vectors", "pixels"])
def test_a_rank_with_no_valid_step_earns_nothing(spec):
    (rows := rows_for(spec)).valid[:] = False
    assert not Novelty(spec.observations.fields, True, 0)(rows, range(32), 0.9).any()


def test_the_intrinsic_return_has_a_deviation_of_one():
    rewards = Novelty(VECTORS.observations.fields, True, 0)(rows_for(VECTORS), range(32), 0.0)
    assert float(rewards.std()) == pytest.approx(1, abs=0.03)  # with no discount, the return is the reward


def intrinsic_reward(mode, seed=0):
    return IntrinsicReward(ActorCritic(VECTORS, ModelConfig()), ExplorationConfig(intrinsic_reward=mode), 1000, seed)


def bonuses_for(intrinsic, rows, env_steps):
    intrinsic.note_rewards(rows, RewardConfig(), 1.0, env_steps)
    return intrinsic.bonuses(rows, rows.agent_ids[0], RewardConfig.gamma)


def paying(count, seed=0):
    return dataclasses.replace(rows_for(VECTORS, seed), rewards=(torch.arange(512) < count).float().view(16, 32))


@pytest.mark.parametrize(
    ("mode", "usual", "others", "ends", "weight"),
    [
        ("auto", 0.0, 0, 50, 0.1),
        ("auto", 0.0, 5, 0, 0.075),
        ("auto", -1.0, 0, 10, 5.0),
        ("auto", 1.0, 100, 0, 0.0),
        ("on", 0.0, 200, 0, 0.1),
        ("off", 0.0, 0, 0, 0.0),
    ],
)
def test_the_weight_falls_as_rewards_are_found(mode, usual, others, ends, weight):
    rows = rows_for(VECTORS)
    rows.rewards[:] = usual
    rows.rewards.view(-1)[:others], rows.terminated.view(-1)[:ends] = 3.0, True
    intrinsic = intrinsic_reward(mode)
    bonuses = bonuses_for(intrinsic, rows, 0)
    assert intrinsic.weight == pytest.approx(weight) and (bonuses is not None) == (mode == "on")


def test_it_begins_a_fifth_of_the_budget_after_the_last_reward_and_ends_with_the_twentieth():
    intrinsic, rewards_at = intrinsic_reward("auto"), {0: 0, 100: 1, 299: 0, 300: 0, 310: 18, 320: 1, 900: 0}
    is_on = [bonuses_for(intrinsic, paying(count), at) is not None for at, count in rewards_at.items()]
    assert is_on == [False, False, False, True, True, False, False]


@pytest.mark.parametrize(("usual", "begins"), [(-1.0, 4096), (0.0, 200_000)])
def test_it_hardly_waits_for_the_first_reward_if_every_step_pays(usual, begins):
    intrinsic = IntrinsicReward(
        ActorCritic(VECTORS, ModelConfig()), ExplorationConfig(intrinsic_reward="auto"), 10**7, 0
    )
    rows = dataclasses.replace(rows_for(VECTORS), rewards=torch.full((16, 32), usual))
    rows.terminated[:] = False
    assert [bonuses_for(intrinsic, rows, at) is not None for at in (0, begins - 1, begins)] == [
        0,
        0,
        1,
    ]


def test_a_restored_intrinsic_reward_goes_on_as_the_first_does():
    first, restored = intrinsic_reward("auto"), intrinsic_reward("auto", seed=1)
    bonuses_for(first, paying(3), 0)
    bonuses_for(first, paying(0), 200)
    restored.load_state_dict(first.state_dict())
    (rows := paying(1, seed=1)).episode_starts[1] = True  # a resume begins new episodes
    expected, actual = (bonuses_for(each, rows, 210) for each in (first, restored))
    assert torch.equal(actual, expected) and expected.any()


def test_a_saved_run_keeps_its_own_number_of_features():
    wide = Novelty(VECTORS.observations.fields, True, 0, run_features=256)
    (intrinsic := intrinsic_reward("on")).load_state_dict(intrinsic.state_dict() | {"novelty": wide.state_dict()})
    expected = intrinsic.weight * wide(rows := rows_for(VECTORS), range(32), RewardConfig.gamma)
    rows.agent_ids[:] = torch.arange(32)
    torch.testing.assert_close(bonuses_for(intrinsic, rows, 0), expected)


class Corridor(gym.Env):
    """Pays 1 at its far end. Two of its three actions go back, so random play would need 2^25 tries to get there."""

    observation_space, action_space = spaces.Box(0, 25, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.steps = max(0, self.place + (1 if action == 1 else -1)), self.steps + 1
        return np.array([self.place], np.float32), float(self.place == 25), self.place == 25, self.steps == 40, {}


@pytest.mark.parametrize(("mode", "score"), [("auto", 1), ("off", 0)])
def test_novelty_leads_to_a_reward_that_chance_never_finds(mode, score):
    sf_core.train(Corridor, train_for_env_steps=60_000, seed=1, serial_mode=True, intrinsic_reward=mode)
    assert max(curve("reward/reward")) == pytest.approx(score, abs=0.1)


def test_scores_leave_the_intrinsic_reward_out_and_a_resume_keeps_its_counts(capsys):
    result = train_quickly(Corridor, 512, intrinsic_reward="on")
    train_quickly(Corridor, 1024)
    states = [each["algorithm"]["novelty"] for each in checkpoints()]
    assert torch.equal(*(state["in_run.features.projection"] for state in states))
    assert states[1]["in_run.features.normalizer.count"] > 1.9 * states[0]["in_run.features.normalizer.count"]
    assert capsys.readouterr().out.count("rewarded for novelty") == 1
    assert set(curve("reward/reward")) <= {0} and min(curve("train/intrinsic_reward")) > 0
    assert result.mean_reward * result.mean_reward_episodes in range(6)  # An episode pays 0 or 1.


def test_an_env_with_dense_rewards_learns_the_same_weights_without_it():
    for mode in ("auto", "off"):
        train_quickly("Pendulum-v1", 1024, intrinsic_reward=mode, experiment=mode, deterministic=True)
    automatic, off = (checkpoints(run=RUN.with_name(mode))[-1]["model"] for mode in ("auto", "off"))
    torch.testing.assert_close(automatic, off, rtol=0, atol=0)


def test_a_malformed_state_is_refused():
    train_quickly(Steady, 256)
    (path,) = RUN.glob("checkpoint_p0/checkpoint_*.pth")
    torch.save(checkpoints()[0] | {"algorithm": {"entropy": "high"}}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    with pytest.raises(sf_core.UsageError, match="--warm_start"):
        train_quickly(Steady, 512)
