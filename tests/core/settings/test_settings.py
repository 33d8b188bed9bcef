import json
import re
from pathlib import Path

import pytest
from running import RUN, spec_like

import sf_core
from sf_core.config.flags import flags_of
from sf_core.envs.gymnasium_envs import GymnasiumOptions
from sf_core.errors import UsageError
from sf_core.ppo.flags import samples_per_batch
from sf_core.settings.algorithms import TRAINING_SECTIONS
from sf_core.settings.loading import load_settings
from sf_core.settings.sharing import shared_settings
from sf_envs.doom import FAMILY

KWARGS = {"g": 9.8, "on": True, "off": False, "name": "8x8", "sum": "a=b"}


def save_config(**values):
    (RUN / "checkpoint_p0").mkdir(parents=True)
    (RUN / "config.json").write_text(json.dumps({"env": "doom_basic", **values}))


def test_typed_wins_over_saved_which_wins_over_the_family_which_wins_over_the_default():
    save_config(ppo_clip_value=0.7, exploration_loss_coeff=0.5, res_w=64)
    flat = load_settings({"ppo_clip_value": "0.9"}).config.flat()
    chosen = [flat[name] for name in ("ppo_clip_value", "exploration_loss_coeff", "res_w", "obs_scale", "reward_clip")]
    assert chosen == [0.9, 0.5, 64, 255, 1000]


def test_a_saved_run_cannot_choose_paths_devices_or_deletion():
    hostile = {
        "train_dir": "/",
        "experiment": "x",
        "restart_behavior": "overwrite",
        "device": "gpu",
        "train_for_seconds": 1,
    }
    save_config(**hostile, cli_args=hostile)
    flat = load_settings({}).config.flat()
    assert [flat[name] for name in hostile] == ["train_dir", "default_experiment", "resume", "auto", None]


def test_a_saved_module_is_imported_only_when_typed_again():
    save_config(env="this:Env-v0")
    with pytest.raises(UsageError, match="type --env='this:Env-v0' again"):
        load_settings({})


@pytest.mark.parametrize(
    "saved",
    [
        {"env_kwargs": {"log": "../../.bashrc"}},
        {"env_kwargs": {"logs": [{"to": "notes.txt"}]}},
        {"eval_every_env_steps": 1, "eval_env": "this:Env-v0"},
    ],
)
def test_saved_values_that_could_reach_a_file_or_a_module_must_be_typed_again(saved):
    save_config(env="CartPole-v1", **saved)
    with pytest.raises(UsageError, match="If you trust it"):
        load_settings({})
    assert load_settings(saved).config.flat().items() >= saved.items()


def test_plain_env_arguments_are_inherited_and_only_they_are_shared():
    save_config(env="FrozenLake-v1", env_kwargs={"map_name": "8x8"})
    assert shared_settings(load_settings({})).values["env_kwargs"] == {"map_name": "8x8"}
    (RUN / "config.json").unlink()
    shared = shared_settings(
        load_settings({"env": "Ant-v5", "env_kwargs": {"xml_file": "/home/me/ant.xml", "n": 2}})
    ).values
    assert "/home" not in json.dumps(shared) and shared["env_kwargs"]["n"] == 2


def test_a_key_that_a_saved_config_lacks_keeps_the_behaviour_from_before_it():
    fresh = load_settings({"env": "mujoco_ant"}).config
    save_config(env="mujoco_ant")
    old = load_settings({}).config
    assert [(each.model.rescale_actions, each.flat()["recompute_values"]) for each in (fresh, old)] == [(1, 1), (0, 0)]


def test_defaults_follow_the_env_but_lose_to_its_family_and_to_typed_flags():
    def chosen(typed, has_images, slots):
        config = load_settings(typed).for_env(spec_like(has_images, slots)).config
        return config.model.nonlinearity, samples_per_batch(config)

    assert chosen({"env": "CartPole-v1"}, False, 1) == ("tanh", 2048)
    assert chosen({"env": "CartPole-v1"}, True, 1000) == ("elu", 32 * 1000)
    assert chosen({"env": "CartPole-v1", "nonlinearity": "relu", "batch_size": 64}, True, 1000) == ("relu", 256)
    assert chosen({"env": "atari_pong"}, True, 1)[0] == "relu"


def test_sizes_chosen_for_another_machine_are_chosen_afresh_unless_they_were_typed():
    save_config(num_workers=63, num_envs_per_worker=6, cli_args={"num_envs_per_worker": 6}, mystery=1)
    settings = load_settings({"gamma": "0.5"})
    assert (settings.config.layout.num_workers, settings.config.layout.num_envs_per_worker) == (None, 6)
    assert settings.to_save()["cli_args"] == {"num_envs_per_worker": 6, "gamma": 0.5}
    assert settings.to_save()["mystery"] == 1


def test_a_false_start_on_another_env_is_forgotten():
    save_config(obs_scale=255.0)
    assert load_settings({"env": "CartPole-v1"}).config.model.obs_scale == 1


def test_a_preset_wins_over_the_family_and_loses_to_typed_flags():
    save_config(rnn_size=512)  # a false start, which must not override the recipe
    config = load_settings({"preset": "fast", "res_w": 80}).for_env(spec_like(True)).config
    assert config.run.env.startswith("doom_")
    assert (config.model.rnn_size, config.env_options.res_w, config.model.obs_scale) == (128, 80, 255)


@pytest.mark.parametrize(
    ("env", "remedy"),
    [("doom_basic", "It has: basic, fast, sample_factory"), ("CartPole-v1", "It has: basic, sample_factory")],
)
def test_an_unknown_preset_is_refused(env, remedy):
    with pytest.raises(UsageError, match=remedy):
        load_settings({"env": env, "preset": "quick"})


def test_recurrence_keeps_following_the_rollout():
    save_config(rollout=8, recurrence=8)
    assert load_settings({"rollout": 16}).config.batch.recurrence == 16


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("train_for_env_steps", "4e6", 4_000_000),
        ("train_for_env_steps", "4_000_000", 4_000_000),
        ("async_rl", "FALSE", False),
        ("encoder_mlp_layers", ["3", "4"], (3, 4)),
        ("encoder_mlp_layers", [], ()),
        ("env_kwargs", ["g=9.8", "on=True", "off=false", "name=8x8", "sum=a=b"], KWARGS),
        ("env_kwargs", [json.dumps(KWARGS)], KWARGS),
        ("env_kwargs", {"size": (2, 3)}, {"size": {"$type": "tuple", "value": [2, 3]}}),
        ("train_dir", Path("a/b"), "a/b"),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    assert flags_of(*TRAINING_SECTIONS, GymnasiumOptions)[name].parse(text) == value


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "name an env with --env"),
        ("train --env=doom_helth_gathering", "Did you mean doom_health_gathering or"),
        ("train --env=Cartpole-v1", "Did you mean CartPole-v1"),
        ("train --env=no_such_module:Env-v0", "cannot be imported"),
        ("train --env=doom_basic --learning_rte=1", "Did you mean --learning_rate"),
        ("train --env=doom_basic --num-workers 2", "Did you mean --num_workers"),
        ("train --seed=1 doom_basic", "Unexpected argument 'doom_basic'"),
        ("train --env", "expected one argument"),
        ("train --env=doom_basic --gamma=1.5", "--gamma must be at most 1"),
        ("train --env=doom_basic --gamma=nan", "a finite number"),
        ("train --env=doom_basic --num_workers=1.5", "a whole number"),
        ("train --env=doom_basic --async_rl=no", "True or False"),
        ("train --env=doom_basic --rnn_type=rnn", "one of gru, lstm"),
        ("train --env=doom_basic --rollout=48", "multiple of --rollout (48)"),
        ("train --env=doom_basic --recurrence=1", "cannot learn to remember"),
        ("train --env=doom_basic --experiment=../up", "inside train_dir"),
        ("train --env=CartPole-v1 --res_w=64", "a flag of Doom envs"),
        ("train --env=doom_basic --num_envs_per_worker=3 --worker_num_splits=2", "multiple of --worker_num_splits"),
        ("train --env=doom_basic --async_rl=False --num_workers=3 --num_envs_per_worker=1", "3 envs x 16 steps"),
        ("train --env=Pendulum-v1 --exploration_loss=symmetric_kl", "needs discrete actions"),
        ("train --env=Pendulum-v1 --env_kwargs gravity=1", "unexpected keyword argument 'gravity'"),
        ("train --env=Pendulum-v1 --env_kwargs 9.81", "NAME=VALUE pairs"),
        ("train --env=atari_pong --env_kwargs mode=1", "a flag of Gymnasium envs"),
        ("train --env=atari_brekout", "Did you mean atari_breakout"),
        ("train --env=CartPole-v1 --lr_adaptive_min=1", "above --lr_adaptive_max"),
        ("train --env=CartPole-v1 --eval_every_env_steps=9 --eval_env=Acrobot-v1", "Choose another --eval_env"),
        ("train --env=CartPole-v1 --num_agents=2", "--num_agents=2 is not supported"),
        ("train --env=CartPole-v1 --train_for=1", "Unknown flag --train_for"),
        ("train --env=CartPole-v1 --policy_index=1", "--warm_start"),
        ("pull", "USER/NAME"),
        ("push --train_script=$(x)", "a module's name"),
        ("export", "There is no run at"),
        ("eval", "There is no run at"),
        ("enjoy", "There is no run at"),
        ("enjoy --save_vidoe", "Did you mean --save_video"),
        ("enjoy --save_video --video_name=../x", "without a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_creates_nothing(command_line, message, capsys):
    assert sf_core.main(command_line.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n"), list(Path().iterdir())) == ("", 1, [])


@pytest.mark.parametrize("command", ["train", "enjoy"])
def test_a_mistyped_experiment_gets_the_nearest_run(command, capsys):
    save_config()
    assert sf_core.main([command, "--experiment=defualt_experiment"]) == 2
    assert "Did you mean --experiment=default_experiment?" in capsys.readouterr().err
    assert list(RUN.parent.iterdir()) == [RUN]


@pytest.mark.parametrize("text", ['{"env": "doom_basic",', "[]", '{"env": "doom_basic", "gamma": "high"}'])
def test_a_broken_config_is_named_and_kept(text, capsys):
    save_config()
    (RUN / "config.json").write_text(text)
    assert sf_core.main(["train"]) == 2
    assert "config.json" in capsys.readouterr().err
    assert (RUN / "config.json").read_text() == text


def flags_in_help(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        sf_core.main(["train", *arguments])
    return set(re.findall(r"^  --(\w+) ", capsys.readouterr().out, re.MULTILINE))


def test_help_is_brief_and_a_word_finds_a_topic_or_a_flag(capsys):
    brief = flags_in_help(capsys, "--help")
    assert len(brief) == 27 and {"env", "env_kwargs", "learning_rate"} <= brief and "adam_eps" not in brief
    assert flags_in_help(capsys, "--env=CartPole-v1", "-h") == brief
    assert flags_in_help(capsys, "--help", "ADAM") == {"adam_beta1", "adam_beta2", "adam_eps"}
    assert {"gae_lambda", "value_loss_coeff"} <= flags_in_help(capsys, "--help=loss")
    assert sf_core.main(["train", "--help", "nothing"]) == 2
    assert "The topics are: Run folder; Run;" in capsys.readouterr().err


def test_help_lists_every_flag_with_dooms_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        sf_core.main(["train", "--help-all"])
    text = " ".join(capsys.readouterr().out.split())
    flags = flags_of(*TRAINING_SECTIONS, FAMILY.options)
    assert all(f"--{name} " in text for name in flags)
    assert set(FAMILY.defaults) <= set(flags)
    assert "Doom: 4000000;" in text
