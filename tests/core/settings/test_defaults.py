"""Which runs get the default recipe, and that it reads values and never which flags were typed."""

import dataclasses
import json
import shutil

import pytest
from gymnasium import spaces
from running import RUN, spec_like, train_quickly

from sf_core.config.sections import NoiseConfig, OptimizerConfig, RewardConfig
from sf_core.envs.spec import EnvSpec
from sf_core.models.custom import CustomParts
from sf_core.ppo.flags import ExplorationConfig, LossConfig, UpdateConfig, samples_per_batch
from sf_core.settings.loading import load_settings
from sf_core.settings.resolve import Layer
from sf_examples.custom_encoder import LayerNormEncoder

VECTOR, IMAGE = spec_like(False), spec_like(True)


def config_for(spec, custom=None, num_envs=1, **typed):
    return load_settings({"env": "CartPole-v1"} | typed).for_env(spec, custom, num_envs).config


def sizes_of(config):
    return config.batch.rollout, samples_per_batch(config), config.section(UpdateConfig).num_epochs


def has_basic_learning(config, **rewards):
    sections = config.section(LossConfig), config.section(ExplorationConfig), config.rewards, config.noise
    return sections == (LossConfig(), ExplorationConfig(), RewardConfig(**rewards), NoiseConfig())


@pytest.mark.parametrize(
    ("spec", "typed", "expected"),
    [
        (VECTOR, {}, (128, 2048, 10, "gru")),
        (VECTOR, {"env": "Acrobot-v1", "num_epochs": 3, "batch_size": 64}, (128, 512, 3, "gru")),
        (VECTOR, {"encoder_mlp_layers": [256, 256]}, (128, 2048, 4, "gru")),
        (EnvSpec(spaces.Discrete(500), spaces.Discrete(2)), {}, (128, 2048, 4, "gru")),
        (VECTOR, {"use_rnn": True}, (32, 2048, 4, "attention")),
        (VECTOR, {"use_rnn": True, "attention_window": 8}, (32, 2048, 4, "attention")),
        (VECTOR, {"use_rnn": True, "rnn_size": 8}, (32, 2048, 4, "attention")),
        (VECTOR, {"use_rnn": True, "rnn_type": "gru"}, (32, 2048, 4, "gru")),
        (VECTOR, {"use_rnn": True, "rollout": 64, "attention_window": 64}, (64, 2048, 4, "attention")),
        (VECTOR, {"use_rnn": True, "rollout": 64}, (64, 2048, 4, "gru")),
        (VECTOR, {"num_envs": 18}, (128, 2048, 10, "gru")),
        (VECTOR, {"num_envs": 32}, (64, 2048, 10, "gru")),
        (VECTOR, {"num_envs": 32, "train_for_env_steps": 10**6}, (128, 4096, 10, "gru")),
        (VECTOR, {"num_envs": 256}, (32, 256 * 32, 10, "gru")),
        (spec_like(False, 24), {}, (128, 24 * 128, 10, "gru")),
        (spec_like(False, 64), {}, (32, 2048, 10, "gru")),
        (spec_like(False, 1000), {}, (32, 1000 * 32, 5, "gru")),
        (IMAGE, {"use_rnn": True}, (32, 1024, 2, "gru")),
    ],
)
def test_the_recipe_follows_the_spaces_and_the_other_flags(spec, typed, expected):
    config = config_for(spec, **typed)
    assert (*sizes_of(config), config.model.rnn_type) == expected
    assert config.section(ExplorationConfig).intrinsic_reward == "auto"


@pytest.mark.parametrize(
    ("budget", "rate", "minibatch"),
    [(1000, 0.005, 256), (500_000, 0.005, 256), (10**6, 0.0025, 512), (3 * 10**6, 0.001, 1024), (None, 0.001, 256)],
)
def test_a_small_mlp_takes_smaller_steps_from_more_samples_in_a_longer_run(budget, rate, minibatch):
    typed = {"train_for_env_steps": budget} if budget else {}
    chosen, given = config_for(VECTOR, **typed), config_for(VECTOR, **typed, learning_rate=0.5, batch_size=384)
    assert (chosen.optimizer.learning_rate, chosen.batch.batch_size) == (rate, minibatch)
    assert (given.optimizer.learning_rate, given.batch.batch_size) == (0.5, 384)


def test_a_model_of_the_users_own_gets_only_the_exploration():
    config = config_for(VECTOR, CustomParts(encoder=LayerNormEncoder))
    assert config.optimizer == OptimizerConfig() and config.section(ExplorationConfig).entropy_floor > 0


def test_the_basic_preset_is_the_released_recipe():
    config = config_for(VECTOR, preset="basic", use_rnn=True)
    assert has_basic_learning(config) and config.optimizer == OptimizerConfig()
    assert sizes_of(config) == (32, 1024, 4)
    assert (config.model.rnn_type, config.model.rnn_size, config.model.nonlinearity) == ("gru", 512, "tanh")


@pytest.mark.parametrize(
    ("spec", "typed"),
    [
        (VECTOR, {"env": "Hopper-v5"}),
        (IMAGE, {"env": "doom_basic"}),
        (IMAGE, {"env": "doom_basic", "preset": "fast"}),
        (IMAGE, {"env": "atari_pong"}),
        (IMAGE, {"env": "atari_pong", "preset": "fast"}),
        (VECTOR, {"env": "CartPole-v1", "preset": "sample_factory"}),
    ],
)
def test_tuned_families_and_presets_get_none_of_it(spec, typed):
    settings = load_settings(typed)
    expected = config_for(spec, preset="basic").flat() | settings.resolved.layers[Layer.RECIPE]
    actual = settings.for_env(spec).config.flat()
    changed = {name for name in expected.keys() & actual.keys() if actual[name] != expected[name]}
    assert changed <= {"preset", "recurrence"}


def test_a_stored_run_gets_none_of_it_even_for_the_keys_that_it_lacks():
    RUN.mkdir(parents=True)
    (RUN / "config.json").write_text(json.dumps({"env": "CartPole-v1", "use_rnn": True, "versions": {}}))
    config = config_for(dataclasses.replace(VECTOR, likely_grid_keys=("obs",)))
    assert (config.model.rnn_type, config.model.grid_keys, config.batch.rollout) == ("gru", (), 32)
    assert (config.model.normalization, config.model.encoder_per_key) == ("clipped", True)
    assert has_basic_learning(config, reward_clip=1000) and not config.model.use_last_action


@pytest.mark.parametrize("flags", [{}, {"use_rnn": True}])
@pytest.mark.parametrize("preset", ["", "basic"])
def test_a_checkpoint_without_its_config_gets_the_model_that_it_was_trained_with(flags, preset):
    train_quickly("CartPole-v1", 1, preset=preset, **flags)
    trained = load_settings({}).config.model
    (path,) = RUN.glob("checkpoint_p0/checkpoint_*.pth")
    (RUN / "config.json").unlink()
    shutil.copy(path, "bare.pth")
    for source in ({}, {"experiment": "warm", "warm_start": "bare.pth"}):
        model = config_for(VECTOR, **flags, **source).model
        assert (model.rnn_type, model.use_last_action) == (trained.rnn_type, trained.use_last_action)
        assert model.is_relative and model.use_last_action == bool(flags)
        assert (model.rnn_type == "attention") == bool(flags and not preset)
