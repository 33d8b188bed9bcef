"""Cloning from demonstrations whose expert is known, and training on from the clone."""

import dataclasses
import json
import random
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from random_models import random_spec
from running import AIM, RUN, SMALL_SAC, checkpoints, run_command, train_quickly
from toy_envs import Aim, Counter, Recall, Strict

import sf_core
from sf_core.envs.actions import ActionLayout
from sf_core.imitation.clone import Cloning

minari = pytest.importorskip("minari")
EpisodeBuffer = minari.data_collector.EpisodeBuffer
pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec is None")
DATA = "made/expert-v0"


@pytest.fixture(autouse=True)
def own_data_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def record(env, expert, episodes, final=True):
    """Write a data set with Minari's own function. The expert is given the episode's observations so far."""
    buffers = []
    for seed in range(episodes):
        seen, steps, ended = [env.reset(seed=seed)[0]], [], False
        while not ended:
            action = expert(seen)
            obs, reward, terminated, truncated, _ = env.step(
                np.clip(action, 10, 20).astype("f") if isinstance(env, Aim) else action
            )
            seen.append(obs)
            steps.append((action, reward, terminated, truncated))
            ended = terminated or truncated
        actions, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
        observations = np.array(seen if final else seen[:-1])
        buffers.append(EpisodeBuffer(None, None, None, observations, actions, rewards, terminations, truncations))
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    return minari.create_dataset_from_buffers(DATA, buffers, **both).storage.data_path


class Echo(gym.Env):
    """Shows one of three values at random for 20 steps, as a number or as the bright band of an image."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, draws=False):
        self.observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8) if draws else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        return self.showing(self.np_random.integers(3)), 0.0, False, self.steps > 20, {}

    def showing(self, value):
        if not self.observation_space.shape:
            return value
        image = np.zeros((12, 12, 3), np.uint8)
        image[4 * value : 4 * value + 4] = 200
        return image


@pytest.mark.parametrize(("draws", "final"), [(False, True), (False, False), (True, True)])
def test_an_expert_that_repeats_its_observation_is_cloned_exactly(draws, final):
    env = Echo(draws)
    record(env, lambda seen: (seen[-1][::4, 0, 0].argmax() if draws else seen[-1]) - 1, 10, final)
    result = sf_core.clone(
        lambda: Echo(draws), DATA, seed=0, encoder_conv_mlp_layers=32, batch_size=32, learner_threads=1
    )
    policy = sf_core.load_policy(result.run_dir)
    assert [policy.act(env.showing(value), deterministic=True)[0] for value in range(3)] == [-1, 0, 1]
    assert 0 <= result.held_out_loss < 0.05 > result.loss


@pytest.mark.parametrize("core", [None, "gru", "attention"])
def test_only_a_policy_with_memory_clones_an_expert_that_remembers(core):
    record(Recall(), lambda seen: int(seen[0][0] > 0), 60)
    memory = {"use_rnn": True, "rnn_type": core, "rnn_size": 16} if core else {}
    result = sf_core.clone(Recall, DATA, seed=0, **memory, rollout=2, batch_size=16, clone_epochs=10)
    # Without memory, three steps of four are a guess. A window of two steps has to carry the state over.
    assert result.held_out_loss == pytest.approx(0 if core else 0.75 * np.log(2), abs=0.08)


def test_actions_beyond_their_bounds_are_clipped_and_reported(capsys):
    record(Aim(), lambda seen: 15 + 6 * seen[-1].astype(np.float64), 200)
    assert run_command("clone", env=AIM["env"], demonstrations=DATA, seed=0, batch_size=32) == 0
    beyond = sum(abs(each.actions[0, 0] - 15) > 5 for each in minari.load_dataset(DATA))
    assert f"{beyond} numbers in the demonstrations' actions are beyond their bounds" in capsys.readouterr().err
    actions, _ = sf_core.load_policy(RUN).act(np.array([[-0.5], [0.0], [0.5]]), deterministic=True)
    assert actions[:, 0] == pytest.approx([12, 15, 18], abs=0.4)


@pytest.mark.parametrize(("noise", "stddev"), [(0.3, 0.3), (0.0, 0.1)])
def test_a_clone_finds_the_gaussian_behind_clipped_actions_and_keeps_some_deviation(noise, stddev):
    # The mean is on the upper bound, so half of the noisy actions are clipped. Taken as exact, they would give 0.18.
    draws, mean = np.random.default_rng(0), 20 if noise else 17
    record(Aim(), lambda seen: np.minimum(mean + 5 * noise * draws.normal(size=1), 20), 500)
    result = sf_core.clone(Aim, DATA, seed=0, batch_size=32, clone_learning_rate=0.01, held_out_share=0)
    actions, _ = sf_core.load_policy(result.run_dir).act(np.zeros((4000, 1)))
    assert np.quantile(actions, [0.16, 0.5]) == pytest.approx([mean - 5 * stddev, mean], abs=stddev)


def test_bounds_are_in_the_units_of_a_row():
    space = spaces.Tuple([spaces.Box(10, 20, (2,)), spaces.Discrete(3), spaces.Box(0, np.inf, ())])
    assert ActionLayout(space).bounds().tolist() == [[-1, -1, -np.inf, -1], [1, 1, np.inf, np.inf]]
    assert ActionLayout(space, rescale=False).bounds().tolist() == [[10, 10, -np.inf, 0], [20, 20, np.inf, np.inf]]
    assert np.isinf(ActionLayout(space, squash=True).bounds()).all()


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_encoding_an_action_undoes_decoding_it(seed, squash):
    layout = ActionLayout(random_spec(random.Random(seed)).action_space, True, squash)
    rows = layout.sample(np.random.default_rng(seed), None, 5)
    again, clipped = layout.encode(layout.decode(rows), 5)
    assert again == pytest.approx(rows, abs=1e-4) and not clipped


@pytest.mark.parametrize(("shared", "wanted"), [(True, "on"), (False, "off")])
def test_ppo_holds_a_clone_still_until_its_critic_is_fitted_and_then_improves_on_it(shared, wanted):
    record(Aim(), lambda seen: 16 + 4 * seen[-1].clip(-1, 1), 200)  # one too high, which costs 0.04
    shape = {"rollout": 8, "batch_size": 64, "num_batches_per_epoch": 2, "actor_critic_share_weights": shared}
    clone = sf_core.clone(Aim, DATA, seed=0, experiment="clone", critic_warmup_env_steps=1280, **shape).run_dir
    obs = np.linspace(-0.8, 0.8, 9)[:, None]
    cloned, _ = sf_core.load_policy(clone).act(obs, deterministic=True)
    flags = {
        "warm_start": clone,
        "serial_mode": True,
        "compile": wanted,
        "seed": 0,
        "lr_schedule": "constant",
        "num_epochs": 4,
    }
    sf_core.train(Aim, train_for_env_steps=1280, **flags)
    policy = sf_core.load_policy(RUN)
    assert np.array_equal(policy.act(obs, deterministic=True)[0], cloned)
    assert policy.value(obs).mean() == pytest.approx(-0.05, abs=0.03)
    sf_core.train(Aim, train_for_env_steps=5120, **flags)
    assert np.abs(sf_core.load_policy(RUN).act(obs, deterministic=True)[0] - 15 - 4 * obs).mean() < 0.6
    first, last = (torch.load(max(run.glob("checkpoint_p0/checkpoint_*")))["model"] for run in (clone, RUN))
    (mean,) = (name for name in first if name.endswith("obs.running_mean"))
    assert last[mean].item() == pytest.approx(first[mean].item(), abs=1e-9)


def test_a_clone_stores_gentle_settings_unless_others_are_typed():
    record(Echo(True), lambda seen: 0, 2)
    flags = {"demonstrations": DATA, "clone_epochs": 1, "encoder_conv_mlp_layers": 8, "restart_behavior": "overwrite"}
    names = "actor_critic_share_weights", "gamma", "critic_warmup_env_steps", "entropy_floor", "num_epochs"
    for typed, expected in (({}, [False, 0.998, 20_000, 0, 2]), ({"gamma": 0.9}, [False, 0.9, 20_000, 0, 2])):
        run = sf_core.clone(lambda: Echo(True), **flags, **typed).run_dir
        assert list(map(json.loads((run / "config.json").read_text()).get, names)) == expected


def test_collect_writes_what_minari_reads_and_both_sources_give_one_clone(tmp_path):
    observed = spaces.Dict(screen=spaces.Box(0, 255, (32, 32, 3), np.uint8), kind=spaces.Tuple([spaces.Discrete(3)]))
    acted = spaces.Dict(move=spaces.Discrete(3), turn=spaces.Box(0, 1, (2,)))
    small = {"encoder_conv_mlp_layers": 8, "learner_threads": 1}
    make_env = lambda: gym.wrappers.TimeLimit(Strict(observed, acted), 3)  # noqa: E731
    train_quickly(make_env, 1, **small, num_epochs=1)
    batches = list(sf_core.collect(RUN, env=make_env, num_envs=2, rollout=4, steps=15, save_to="minari/mine-v0"))
    data = minari.load_dataset("mine-v0")
    assert (len(batches), data.total_steps, data.observation_space, data.action_space) == (2, 16, observed, acted)
    first = data[0]
    assert np.array_equal(first.observations["screen"][:-1], batches[0].obs["screen"][: len(first), 0])
    assert np.array_equal(first.observations["screen"][-1], batches[0].next_obs["screen"][len(first) - 1, 0])
    assert all(each.terminations[-1] != each.truncations[-1] for each in data)

    for name, source in {"one": batches, "two": tmp_path / "minari" / "mine-v0"}.items():
        sf_core.clone(make_env, source, experiment=name, seed=0, clone_epochs=1, **small)
    one, two = (checkpoints(run=Path("train_dir", name))[0]["model"] for name in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_the_commands_go_from_an_agent_to_a_clone_that_is_scored(recall_run, capsys):
    env = "toy_envs:Recall-v0"
    assert run_command("collect", env=env, save_to="data", steps=512, eval_deterministic=True) == 0
    assert run_command("collect", env=env, save_to="data", steps=1) == 2 and "is left alone" in capsys.readouterr().err
    flags = {"env": env, "demonstrations": "data", "experiment": "clone", "use_rnn": True, "rnn_size": 16, "seed": 0}
    assert run_command("clone", **flags, rollout=4, batch_size=64, clone_epochs=10) == 0
    assert "on held-out episodes" in capsys.readouterr().out
    assert sf_core.evaluate("train_dir/clone", 20, env=env, deterministic=True, num_workers=1).mean == 1
    assert run_command("clone", **flags) == 2 and "already holds an agent" in capsys.readouterr().err


def test_batches_of_two_collections_are_not_joined_into_one_episode(capsys):
    train_quickly(Counter, 1)
    batches = [next(sf_core.collect(RUN, env=Counter, num_envs=1, rollout=2, seed=seed)) for seed in (0, 1)]
    sf_core.clone(Counter, batches, experiment="clone", clone_epochs=1)
    assert "4 steps in 2 episodes" in capsys.readouterr().out


def test_demonstrations_fill_sacs_buffer_once_and_a_clone_can_start_it():
    record(Aim(), lambda seen: 15 + 4 * seen[-1], 100)
    clone = sf_core.clone(Aim, DATA, experiment="clone", **SMALL_SAC, clone_epochs=100).run_dir
    for budget in (32, 64):
        sf_core.train(Aim, warm_start=clone, demonstrations=DATA, train_for_env_steps=budget, serial_mode=True, seed=1)
        steps = np.load(RUN / "checkpoint_p0" / "replay_buffer.npy")
        assert len(steps) == 100 + budget and steps["action"][:100] == pytest.approx(0.8 * steps["obs"][:100], abs=1e-5)
    assert steps["reward"][100:].mean() > -0.05
    with pytest.raises(sf_core.UsageError, match="PPO learns only from its own steps"):
        train_quickly(Aim, 1, demonstrations=DATA, experiment="ppo")


def test_demonstrations_that_sacs_buffer_cannot_hold_are_refused():
    record(Aim(), lambda seen: 15 + 4 * seen[-1], 70)
    with pytest.raises(sf_core.UsageError, match="have 70 steps, and the replay buffer holds 64"):
        sf_core.train(Aim, demonstrations=DATA, **SMALL_SAC, replay_buffer_size=64, train_for_env_steps=32)


def test_data_for_other_spaces_is_refused_with_both():
    record(Aim(), lambda seen: 15 + 4 * seen[-1], 1)
    with pytest.raises(sf_core.UsageError, match=r"have .*actions Box\(10.0, 20.0.*but this env has .*Box\(0.0, 1.0"):
        sf_core.clone(lambda: Strict(Aim.observation_space, spaces.Box(0, 1, (1,))), DATA)
    assert not RUN.exists()


def test_bad_batches_get_one_message():
    train_quickly(Counter, 1, experiment="expert")
    endless = sf_core.collect("train_dir/expert", env=Counter, num_envs=1, rollout=3)
    batch = next(endless)
    for env, data, message in [
        (Counter, endless, "or a list of batches"),
        (Aim, batch, r"Episode 0 .* its actions have the shape \(\)"),
        (Counter, dataclasses.replace(batch, actions=batch.actions + 3), "not in Discrete"),
        (Counter, dataclasses.replace(batch, rewards=batch.rewards * np.nan), "not finite"),
        (Counter, "nowhere", "no Minari data set at nowhere"),
    ]:
        with pytest.raises(sf_core.UsageError, match=message):
            sf_core.clone(env, data)
    assert not RUN.exists()


def test_nothing_in_a_data_set_is_run_as_code():
    folder = record(Aim(), lambda seen: 15 + 4 * seen[-1], 2)
    Path("planted.py").write_text("open('ran', 'w').close()")
    spec = gym.envs.registration.EnvSpec("Planted-v0", "planted:Env").to_json()
    metadata = json.loads((folder / "metadata.json").read_text()) | {"env_spec": spec}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    sf_core.clone(Aim, DATA, clone_epochs=1, experiment="whole")
    del metadata["action_space"]
    (folder / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(sf_core.UsageError, match="does not state its spaces"):
        sf_core.clone(Aim, DATA)
    assert not Path("ran").exists()


def test_a_damaged_data_set_is_named():
    folder = record(Aim(), lambda seen: 15 + 4 * seen[-1], 2)
    (folder / "main_data.hdf5").write_bytes(b"cut short")
    with pytest.raises(sf_core.UsageError, match="cannot be read"):
        sf_core.clone(Aim, DATA)


def test_ctrl_c_saves_the_clone_so_far(monkeypatch, capsys):
    record(Aim(), lambda seen: 15 + 4 * seen[-1], 20)
    monkeypatch.setattr(Cloning, "loss", lambda *_: signal.raise_signal(signal.SIGINT) or 1.0)
    assert run_command("clone", env=AIM["env"], demonstrations=DATA) == 128 + signal.SIGINT
    assert "Epoch 2" not in capsys.readouterr().out and len(checkpoints()) == 1
