"""Scripts that were written for Sample Factory, with their imports changed."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from expected_outputs import difference_of
from huggingface_hub import ModelCard
from running import RUN, TESTS, checkpoints, curve, run_command, run_python
from toy_envs import Recall, Steady

import sf_compat
from sf_compat import envs, models
from sf_compat.doom import _scenario_of
from sf_core import UsageError
from sf_core.evaluation.players import agent_for_env
from sf_core.models.custom import CustomParts
from sf_core.settings.loading import load_settings
from sf_core.storage.checkpoints import find_agent, open_checkpoint
from sf_envs.doom.scenarios import SCENARIOS
from sf_envs.doom.settings import DEFAULTS, FAST, DoomOptions
from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg, register_vizdoom_components

QUICK = ["--serial_mode=True", "--batch_size=64", "--rollout=8", "--train_for_env_steps=512", "--rnn_size=8"]


@pytest.fixture(autouse=True)
def nothing_registered():
    yield
    envs.REGISTERED.clear()
    sf_compat.global_model_factory().make_encoder = None


def configure(*flags, evaluation=False, **defaults):
    argv = ["--env=mine", *flags]
    parser, _ = sf_compat.parse_sf_args(argv, evaluation)
    parser.add_argument("--pay", type=float, default=1.0)
    parser.add_argument("--level", default="maps/first.txt")
    parser.set_defaults(**{"encoder_mlp_layers": [8]} | defaults)
    return sf_compat.parse_full_cfg(parser, argv)


def saved():
    return json.loads((RUN / "config.json").read_text())


def test_the_courses_lesson_runs_in_one_process(hub):
    small = ["--num_workers=2", "--num_envs_per_worker=2", "--batch_size=128", "--train_for_env_steps=1000"]
    small += ["--rnn_size=16", "--encoder_conv_mlp_layers=16"]
    script = (
        "import functools; from sf_examples import course_lesson as lesson; lesson.EPISODES = 2\n"
        "lesson.configure = functools.partial(lesson.configure, '--seed=1')\n"
        f"lesson.main('tester/lesson', *{small})"
    )
    ran = run_python("-c", script)
    assert ran.returncode == 0, ran.stderr
    files = hub.repositories["tester/lesson"].files
    card = ModelCard(files["README.md"].decode()).data
    (result,) = card.eval_results
    assert (card.library_name, card.model_name) == ("sample-factory", "APPO")
    assert {"deep-reinforcement-learning", "reinforcement-learning", "sample-factory"} <= set(card.tags)
    assert (result.dataset_name, result.task_type) == ("doom_health_gathering_supreme", "reinforcement-learning")
    assert b"Its num_" not in files["README.md"] and b"cannot play" not in files["README.md"]
    assert 2.8 < float(result.metric_value.split(" +/- ")[0]) < 21  # standing still lasts 284 frames
    assert files["replay.mp4"][4:8] == b"ftyp" and "The downloaded agent scores" in ran.stdout
    assert [saved()[name] for name in ("ppo_clip_ratio", "ppo_clip_value", "env_frameskip")] == [0.1, 0.2, 4]
    assert run_command("enjoy", experiment="lesson", max_num_episodes=1) == 0


def test_a_scripts_flags_are_saved_and_its_defaults_lose_to_them():
    sf_compat.register_env("mine", lambda name, cfg, env_config, render_mode: Steady(pay=cfg.pay))
    cfg = configure(*QUICK, "--pay=3", "--env_frameskip=2", gamma=0.5)
    cfg.gae_lambda = 0.25
    assert sf_compat.run_rl(cfg) == 0
    names = ("env", "pay", "gamma", "gae_lambda", "learning_rate", "use_rnn")
    assert [saved()[name] for name in names] == ["mine", 3, 0.5, 0.25, 1e-4, True]
    assert (checkpoints()[-1]["env_steps"], checkpoints()[-1]["train_step"]) == (512, 4)

    assert sf_compat.enjoy(configure(evaluation=True, encoder_mlp_layers=[99])) == (0, 15)
    assert sf_compat.enjoy(configure("--pay=1", evaluation=True)) == (0, 5)
    (RUN / "config.json").write_text(json.dumps(saved() | {"level": "../elsewhere"}))
    with pytest.raises(UsageError, match="level may name a file"):
        sf_compat.enjoy(configure(evaluation=True))


def test_observers_training_info_and_reward_shaping_reach_across_processes():
    class Shaped(Steady, sf_compat.TrainingInfoInterface, sf_compat.RewardShapingInterface):
        def __init__(self, name, cfg, env_config, render_mode):
            Steady.__init__(self, length=1)
            sf_compat.TrainingInfoInterface.__init__(self)
            self.place = env_config.env_id

        def set_reward_shaping(self, reward_shaping, agent_idx):
            self.pay = reward_shaping["pay"]

        def step(self, action):
            stats = {"told": self.training_info.get("approx_total_training_steps", 0), "place": self.place}
            return *super().step(action)[:4], {"episode_extra_stats": stats}

    class Watcher(sf_compat.AlgoObserver):
        def on_init(self, runner):
            calls.append("init")

        def on_start(self, runner):
            runner.update_reward_shaping(0, {"pay": 4.0})

        def on_training_step(self, runner, iteration):
            calls.append(iteration)

        def extra_summaries(self, runner, policy_id, writer, env_steps):
            writer.add_scalar("mine/steps", runner.env_steps[policy_id], env_steps)

        def on_stop(self, runner):
            calls.append("stop")

    calls = []
    sf_compat.register_env("mine", Shaped)
    _, runner = sf_compat.make_runner(configure(*QUICK[1:], "--num_workers=1", "--train_for_env_steps=12800"))
    runner.register_observer(Watcher())
    assert runner.init() == runner.run() == 0
    assert calls == ["init", *range(1, 201), "stop"] and curve("mine/steps")[0] == 64
    assert curve("reward/reward")[-1] == 4 and curve("policy_stats/avg_told")[-1] >= 64
    assert curve("policy_stats/avg_place_max")[-1] == 1


def test_a_handler_is_called_for_each_episode_however_many_a_rollout_has():
    sf_compat.register_env("mine", lambda name, cfg, env_config, render_mode: Steady(length=1))
    sizes = ["--num_workers=1", "--num_envs_per_worker=8", "--worker_num_splits=1", "--rollout=32", "--batch_size=256"]
    _, runner = sf_compat.make_runner(configure(*QUICK, *sizes, "--train_for_env_steps=512"))
    episodes = []
    runner.register_episodic_stats_handler(lambda runner, message, policy: episodes.append(message))
    assert runner.run() == 0 and len(episodes) == 512


def test_a_scripts_encoder_is_trained_and_its_env_recorded():
    class Mine(sf_compat.Encoder):
        def __init__(self, cfg, obs_space):
            super().__init__(cfg)
            self.body = sf_compat.create_mlp([int(cfg.pay)], *obs_space["obs"].shape, sf_compat.nonlinearity(cfg))

        def forward(self, obs_dict):
            return self.body(obs_dict["obs"])

    sf_compat.register_env("mine", lambda name, cfg, env_config, render_mode=None: Recall(render_mode))
    sf_compat.global_model_factory().register_encoder_factory(Mine)
    assert sf_compat.run_rl(configure(*QUICK, "--pay=7")) == 0
    checkpoint = checkpoints()[-1]
    assert checkpoint["model"]["encoder.body.0.weight"].shape == (7, 2)
    theirs = {name: checkpoint[name] for name in ("train_step", "env_steps", "model")}
    torch.save(theirs, max(RUN.glob("checkpoint_p0/*.pth")))
    assert sf_compat.enjoy(configure("--save_video", evaluation=True))[0] == 0 and (RUN / "replay.mp4").exists()


def test_the_doom_encoder_as_a_module_gives_sample_factorys_outputs(stand_in_wads):
    shutil.copytree(TESTS / "sample_factory_runs" / "doom_battle", RUN)
    settings = load_settings({})
    checkpoint = open_checkpoint(find_agent(settings.folder, "latest").path)
    own = CustomParts(
        lambda shapes: models.make_script_encoder(sf_compat.make_vizdoom_encoder, settings.config.model, shapes)
    )
    assert difference_of(*agent_for_env(settings, checkpoint, "doom_battle", own)[:2], RUN) < 1e-4


def test_a_failure_is_a_status_and_a_mistake_an_exception():
    with pytest.raises(UsageError, match="Call register_env"):
        sf_compat.run_rl(configure())
    sf_compat.register_env("mine", lambda *_: 1 / 0)
    assert sf_compat.run_rl(configure(*QUICK)) == 1
    with pytest.raises(UsageError, match="not supported"):
        sf_compat.run_rl(configure(num_humans=1))


def test_the_course_takes_the_fast_preset_and_its_number_of_agents_without_a_warning(capsys):
    register_vizdoom_components()
    named = ["--env=doom_multi_duel", "--num_workers=1"]
    small = ["--num_envs_per_worker=1", "--batch_size=48", "--train_for_env_steps=1", "--score_episodes=0"]
    assert (
        sf_compat.run_rl(parse_vizdoom_cfg([*named, *small, "--preset=fast", "--num_agents=3", "--timelimit=0.02"]))
        == 0
    )
    assert sf_compat.enjoy(parse_vizdoom_cfg([*named, "--no_render", "--max_num_episodes=1"], evaluation=True))[0] == 0
    output = capsys.readouterr()
    assert "env of 3 agents" in output.out and "Warning" not in output.out + output.err
    ours = load_settings({"env": "doom_multi_duel", "preset": "fast", "experiment": "other"}).config.flat()
    assert all(
        saved()[name] == json.loads(json.dumps(ours[name])) for name in {*FAST, *DEFAULTS} - set(saved()["cli_args"])
    )


def test_a_doom_spec_shares_out_its_files_buttons_in_their_order():
    Path("hall.cfg").write_text(
        "doom_scenario_path = basic.wad\nliving_reward = -1\nepisode_timeout = 300\n"
        "available_buttons = { MOVE_RIGHT ATTACK TURN_LEFT MOVE_LEFT }\navailable_game_variables = { HEALTH }"
    )
    cfg = parse_vizdoom_cfg(["--env=hall"])
    wrappers = [(gym.wrappers.TransformReward, {"func": abs})]
    spec = sf_compat.DoomSpec("hall", "hall.cfg", sf_compat.doom_action_space_basic(), 0.5, 8, extra_wrappers=wrappers)
    with sf_compat.make_doom_env_from_spec(spec, "hall", cfg, None) as env:
        assert env.reset(seed=0)[0].shape == (3, 72, 128)
        assert [env.step((1, 1))[1:4] for _ in range(2)] == [(2, False, False), (2, False, True)]
        game = env.unwrapped.game
        pressed = zip(game.get_available_buttons(), game.get_last_action(), strict=True)
        assert [button.name for button, down in pressed if down] == ["MOVE_RIGHT", "TURN_LEFT"]
    spec.action_space = sf_compat.doom_action_space_extended()
    with pytest.raises(UsageError, match="does not fit its buttons"):
        sf_compat.make_doom_env_from_spec(spec, "hall", cfg, None)


@pytest.mark.parametrize("name", ["doom_basic", "doom_defend_the_line", "doom_battle", "doom_duel_bots", "doom_dm"])
def test_a_built_in_spec_is_the_built_in_scenario(name):
    assert _scenario_of(sf_compat.doom_env_by_name(name), DoomOptions()) == SCENARIOS[name]


def test_a_script_may_have_its_own_flag_under_the_name_of_one_of_our_doom_flags():
    argv = ["--env=doom_basic", "--reward_shaping=generous"]
    parser, _ = sf_compat.parse_sf_args(argv)
    parser.add_argument("--reward_shaping")
    sf_compat.add_doom_env_args(parser)
    cfg = sf_compat.parse_full_cfg(parser, argv)
    env = sf_compat.make_doom_env_from_spec(sf_compat.doom_env_by_name("doom_basic"), "doom_basic", cfg, None)
    assert cfg.reward_shaping == "generous" and not any(env.get_default_reward_shaping().values())
