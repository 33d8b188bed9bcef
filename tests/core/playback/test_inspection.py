"""Looking inside an agent: its probabilities and features, and the panel that shows them."""

import imageio_ffmpeg
import numpy as np
import pytest
from running import RECALL, RUN, checkpoints, run_command, train_quickly
from toy_envs import Aim, Masked
from toy_games import Relay

import sf_core
from sf_core.playback import inspection


def test_the_probabilities_are_the_policy_heads_of_the_features_and_those_of_acting():
    train_quickly("doom_defend_the_center", 1, preset="fast", score_episodes=0)
    policy = sf_core.load_policy(RUN, seed=0)
    assert policy.action_names == ("NOOP", "TURN_LEFT", "TURN_RIGHT", "NOOP", "ATTACK")
    obs = np.random.default_rng(0).integers(0, 256, (3, 48, 64), np.uint8)
    _, state = policy.act(obs)
    weights = checkpoints()[-1]["model"]
    weight, bias = (
        weights[f"action_parameterization.distribution_linear.{name}"].numpy() for name in ("weight", "bias")
    )
    odds = np.exp(weight @ policy.features(obs, state) + bias)
    turning, shooting = policy.action_probabilities(obs, state)
    assert turning == pytest.approx(odds[:3] / odds[:3].sum(), abs=1e-5)
    assert shooting == pytest.approx(odds[3:] / odds[3:].sum(), abs=1e-5)

    batch = np.repeat(obs[None], 2000, 0)
    turns, _ = policy.act(batch, state.repeat(2000, 1))[0]
    assert np.bincount(turns, minlength=3) / 2000 == pytest.approx(turning, abs=0.04)
    assert policy.action_probabilities(batch[:2])[0].shape == (2, 3) and policy.features(batch[:2]).shape == (2, 384)


def test_a_gaussian_gives_its_mean_and_deviation():
    train_quickly("MountainCarContinuous-v0", 1, initial_stddev=0.1, learning_rate=1e-12, score_episodes=0)
    policy = sf_core.load_policy(RUN, seed=0)
    mean, stddev = policy.action_probabilities([-0.5, 0.0])
    actions, _ = policy.act(np.tile([-0.5, 0.0], (4000, 1)))
    assert stddev == pytest.approx([0.1], rel=0.02)
    assert actions.mean() == pytest.approx(mean[0], abs=0.01) and actions.std() == pytest.approx(0.1, abs=0.01)


@pytest.fixture
def lines(monkeypatch):
    """The name and value of each line that the panel draws."""
    drawn = []
    line = inspection._Column.line

    def noting(column, name, value, *arguments, **keywords):
        drawn.append((name, value))
        line(column, name, value, *arguments, **keywords)

    monkeypatch.setattr(inspection._Column, "line", noting)
    return drawn


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


def test_the_panel_follows_the_score_and_leaves_the_game_as_it_is(lines):
    train_quickly("CartPole-v1", 1, score_episodes=0)
    lengths = [int(each["len"]) for each in sf_core.evaluate(RUN, 2, seed=0, num_workers=1).episodes]
    plain = frames_of(sf_core.record_video(RUN, 2, seed=0))
    inspected = frames_of(sf_core.record_video(RUN, 2, seed=0, inspect=True))
    assert len(inspected) == len(plain) == sum(lengths) and inspected[0].shape == (400, 1200, 3)
    assert np.abs(inspected[5][:, :600] - plain[5].astype(int)).mean() < 1
    scores = [float(value) for name, value in lines if name == "Reward so far"]
    assert scores == [*range(1, lengths[0] + 1), *range(1, lengths[1] + 1)]


def test_the_panel_shows_a_trained_agents_value_and_certainty(recall_run, lines):
    assert run_command("enjoy", env=RECALL["env"], save_video=True, inspect=True, max_num_episodes=1, seed=0) == 0
    last = dict(lines)
    assert float(last["Value"]) == pytest.approx(1, abs=0.2) and float(last["Reward so far"]) == 1
    assert max(int(last[option].rstrip("%")) for option in "01") > 90


@pytest.mark.parametrize("env", [Aim, Masked, Relay])
def test_an_env_that_draws_nothing_gets_the_panel_alone(env):
    train_quickly(env, 1, score_episodes=0)
    first, *_ = frames_of(sf_core.record_video(RUN, env=env, inspect=True))
    assert first.shape == (384, 600, 3) and first.std() > 5
