"""SAC as users run it: in the same runner, run folder and commands as PPO."""

import json
import os
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from huggingface_hub import ModelCard
from running import (
    AIM,
    PROMISED_SECONDS,
    RUN,
    SMALL_SAC,
    Program,
    average_reward,
    checkpoints,
    curve,
    is_learning,
    pid_of,
    run_command,
    run_program,
    train_quickly,
    wait_until,
)
from toy_envs import Aim, Counter, Steady, Strict
from toy_games import Relay

import sf_core
from sf_core.envs.spec import EnvSpec
from sf_core.settings.loading import load_settings

BUFFER = RUN / "checkpoint_p0" / "replay_buffer.npy"
SERIAL = AIM | {"serial_mode": True}
BOX = spaces.Box(-1, 1, (2,))


def train(env, steps, **flags):
    return sf_core.train(env, train_for_env_steps=steps, **SMALL_SAC | {"serial_mode": True} | flags)


def aims_well(run=RUN):
    actions, _ = sf_core.load_policy(run).act(np.array([[-0.8], [0.0], [0.8]]), deterministic=True)
    return np.allclose(actions[:, 0], [11.8, 15, 18.2], atol=0.7)


@pytest.mark.parametrize(
    ("actions", "typed", "frames"),
    [(1, {}, 500), (3, {}, 1500), (17, {}, 5000), (3, {"critic_warmup_env_steps": 7}, 7)],
)
def test_more_actions_get_a_longer_random_start(actions, typed, frames):
    spec = EnvSpec(BOX, spaces.Box(-1, 1, (actions,)))
    config = load_settings({"env": "Pendulum-v1", "algo": "SAC", **typed}).for_env(spec).config
    assert config.optimizer.critic_warmup_env_steps == frames


@pytest.fixture(scope="module")
def aim_run_original(tmp_path_factory):
    evaluation = {"eval_every_env_steps": 800, "eval_deterministic": True}
    return sf_core.train(**SERIAL, **evaluation, train_dir=tmp_path_factory.mktemp("sac")).run_dir


@pytest.fixture
def aim_run(aim_run_original):
    shutil.copytree(aim_run_original, RUN)


def test_it_finds_the_best_action_between_bounds_of_10_and_20(aim_run):
    assert aims_well() and np.abs(np.load(BUFFER)["action"]).max() <= 1
    last = checkpoints()[-1]
    assert last["model"]["obs_normalizer.running_mean_std.running_mean_std.obs.count"] == last["env_steps"]


class SteadyBox(Steady):
    action_space = BOX


@pytest.mark.parametrize(("truncates", "value"), [(True, 10), (False, 1 / (1 - 0.9 * 0.8))])
def test_a_time_limit_bootstraps_and_a_termination_does_not(truncates, value):
    train(
        lambda: SteadyBox(5, truncates),
        800,
        gamma=0.9,
        n_step=1 + truncates,
        updates_per_step=8,
        learning_rate=3e-3,
        lr_schedule="linear_decay",
    )
    assert curve("train/value")[-1] == pytest.approx(value, rel=0.1)


def test_the_policys_value_follows_the_critics():
    train(lambda: SteadyBox(1, False, pay=3.0), 1600)
    assert sf_core.load_policy(RUN).value([1.0]) == pytest.approx(3, rel=0.1)


class CounterBox(Counter):
    action_space = BOX

    def step(self, action):
        self.steps += 1
        end, odd = self.steps == 3, self.name % 2 == 1
        return np.array([self.name % 2, self.steps], np.float32), 1.0, end and not odd, end and odd, {}


def test_a_vector_envs_resets_never_enter_the_buffer():
    result = train(lambda: gym.vector.SyncVectorEnv([CounterBox] * 2), 96)
    steps = np.load(BUFFER)
    assert len(steps) == result.env_steps and np.bincount(steps["obs"][:, 1].astype(int)).tolist() == [32] * 3
    assert (steps["reward"] == 1).all() and steps["terminated"].sum() == steps["truncated"].sum() == 16
    going_on = steps[steps["terminated"] == 0]
    assert np.array_equal(going_on["next_obs"][:, 1], going_on["obs"][:, 1] + 1)
    (linked,) = steps["continues"].nonzero()
    assert len(linked) > 50 and np.array_equal(steps["next_obs"][linked, 1], steps["obs"][linked + 1, 1])


@pytest.mark.parametrize("ratio", [0.03, 2.5])
def test_the_ratio_of_updates_to_steps_holds_across_workers_and_a_resume(ratio):
    for budget in (192, 384):
        flags = AIM | {"train_for_env_steps": budget, "batch_size": 50}
        sf_core.train(**flags, updates_per_step=ratio, num_workers=2)
        updates = int(budget * ratio) // 2 * 2  # two of the critics go with each of the actor
        assert checkpoints()[-1]["train_step"] == updates and len(np.load(BUFFER)) == budget


def test_a_deterministic_run_repeats():
    for name, serial in (("one", True), ("two", False)):
        sf_core.train(**AIM | {"train_for_env_steps": 320}, deterministic=True, serial_mode=serial, experiment=name)
    one, two = (checkpoints(run=Path("train_dir", name))[-1] for name in ("one", "two"))
    torch.testing.assert_close((one["model"], one["algorithm"]), (two["model"], two["algorithm"]), rtol=0, atol=0)


def test_a_resume_needs_no_flag_and_keeps_the_buffer_and_the_optimisers(aim_run, capsys):
    before = np.load(BUFFER)
    assert run_command("train", env=AIM["env"], experiment=RUN.name, train_for_env_steps=1632, serial_mode=True) == 0
    state = checkpoints()[-1]["algorithm"]
    assert np.array_equal(np.load(BUFFER)[:1600], before) and aims_well() and not capsys.readouterr().err
    assert state["critic_moments"][0]["step"] == 1632 and state["temperature_moments"][0]["step"] == (1632 - 112) / 2


def test_without_its_buffer_a_resume_refills_one_before_it_learns(capsys):
    sf_core.train(**SERIAL | {"train_for_env_steps": 320}, compile="off")
    BUFFER.unlink()
    sf_core.train(**SERIAL | {"train_for_env_steps": 480})
    assert "no replay buffer" in capsys.readouterr().err
    assert [(each["env_steps"], each["train_step"]) for each in checkpoints()] == [(320, 320), (480, 320)]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_it_outlasts_the_loss_of_each_kind_of_process(how, capsys):
    victims, struck_at = ["learner", "inference worker 0", "rollout worker 0"], []

    def strike(run):
        has_recovered = (RUN / "sf_log.txt").read_text().count("Restart ") >= len(struck_at)
        if has_recovered and is_learning() and run.env_steps > max(struck_at, default=0) + 300:
            if victims:
                struck_at.append(run.env_steps)
                os.kill(pid_of(victims.pop()), how)
            elif run.env_steps > 1600:
                run.stop()

    flags = {"inference": "worker", "save_every_sec": 0.2, "heartbeat_reporting_interval": 2}
    sf_core.train(**AIM | {"train_for_env_steps": 10**6}, **flags, save_best_after=10**6, callback=strike)
    warnings, last = capsys.readouterr().err, checkpoints()[-1]
    assert warnings.count("Warning: Restart") == 3 and "no replay buffer" not in warnings and aims_well()
    assert len(np.load(BUFFER)) >= last["env_steps"] >= last["train_step"] >= last["env_steps"] - 16


def test_ctrl_c_cuts_a_long_update_short_and_saves_the_buffer():
    slow = AIM | {"updates_per_step": 1000, "batch_size": 4096, "compile": "off"}  # far more than a few seconds' work
    with Program("sf_core", "train", **slow) as program:
        wait_until(lambda: "frames 0 of" in program.output)
        os.killpg(program.process.pid, signal.SIGINT)
        assert program.process.wait(PROMISED_SECONDS) == 128 + signal.SIGINT
        wait_until(lambda: not program.processes(), 5)
    (last,) = checkpoints()
    assert len(np.load(BUFFER)) == last["env_steps"] == 16 and 0 < last["train_step"] < 16_000
    assert last["train_step"] + last["algorithm"]["updates_owed"] == 16_000  # the rest is owed


def test_it_is_evaluated_exported_and_published_without_its_buffer(aim_run, hub):
    assert curve("eval/reward")[-1] > -0.02 < sf_core.evaluate(RUN, 20, env=Aim, deterministic=True, num_workers=1).mean
    assert run_command("export") == 0
    obs = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
    (actions,) = onnxruntime.InferenceSession(RUN / "policy.onnx").run(None, {"obs": obs})
    assert actions == pytest.approx(sf_core.load_policy(RUN).act(obs, deterministic=True)[0], abs=1e-4)

    assert run_program("sf_core", "push", str(RUN), "tester/aim")[0] == 0
    files = hub.repositories["tester/aim"].files
    assert not [name for name in files if "replay_buffer" in name] and json.loads(files["config.json"])["algo"] == "SAC"
    assert "Trained with SAC for 1,600 frames" in ModelCard(files["README.md"].decode()).text


def test_a_checkpoint_without_its_config_still_squashes_its_actions(aim_run, capsys):
    flags = {"env": AIM["env"], "eval_deterministic": True, "max_num_episodes": 20, "seed": 0}
    assert run_command("enjoy", **flags) == 0
    with_config = average_reward(capsys.readouterr().out)
    (RUN / "config.json").unlink()
    assert run_command("enjoy", **flags) == 0 and average_reward(capsys.readouterr().out) == with_config


def test_dict_spaces_and_keys_for_the_critic_alone():
    observed = spaces.Dict(seen=BOX, kind=spaces.Discrete(3), secret=BOX)
    acted = spaces.Dict(arm=spaces.Box(10, 20, (2, 3)), grip=BOX)
    train(lambda: Strict(observed, acted), 160, critic_obs_keys="secret")
    action, _ = sf_core.load_policy(RUN).act({"seen": np.zeros(2), "kind": 1})
    assert action in acted and np.load(BUFFER)["obs"].shape == (160, 7)


def test_ppo_can_start_from_a_sac_agent_with_its_own_settings(aim_run_original):
    sf_core.train(AIM["env"], algo="PPO", warm_start=aim_run_original, train_for_env_steps=1, serial_mode=True)
    saved = json.loads((RUN / "config.json").read_text())
    assert (saved["algo"], saved["rollout"], saved["squash_actions"]) == ("APPO", 32, True) and aims_well()


def test_a_search_tunes_its_own_flags():
    flags = SERIAL | {"train_for_env_steps": 64, "trials": 1, "finalists": 1, "num_seeds": 1, "eval_episodes": 1}
    assert sf_core.search(**flags).settings.keys() == {"gamma", "target_entropy_per_action"}


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ("CartPole-v1", {}, r"needs Box actions with finite bounds, and this env has Discrete\(2\)"),
        (lambda: Strict(BOX, spaces.Box(0, np.inf)), {}, "finite bounds"),
        (lambda: Strict(spaces.Box(0, 255, (40, 40, 3), np.uint8), BOX), {}, "has images"),
        (Relay, {}, "trains one agent"),
        (Aim, {"use_rnn": True}, "recurrent core"),
        (Aim, {"num_policies": 2}, "trains one policy"),
        (Aim, {"squash_actions": False}, "needs --squash_actions"),
        (Aim, {"lr_schedule": "kl_adaptive_epoch"}, "no KL divergence"),
        (
            Aim,
            {"replay_buffer_size": 10**7},
            "10,000,000 steps needs 267 MiB, and 100 MiB .* Lower --replay_buffer_size",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_in_one_line_before_a_folder_is_made(env, flags, message, monkeypatch):
    monkeypatch.setattr("sf_core.sac.sac.free_memory", lambda: 100 << 20)
    with pytest.raises(sf_core.UsageError, match=message) as refusal:
        train(env, 10**9, **flags)
    assert "\n" not in str(refusal.value) and not RUN.exists()


def test_several_ranks_are_refused(start_rank):
    ranks = [start_rank(index, **AIM) for index in (0, 1)]
    assert [each.wait() for each in ranks] == [2, 2] and "SAC runs on one rank" in ranks[0].output


@pytest.mark.parametrize("label", ["APPO", "ppo"])
def test_ppo_has_two_names(label):
    with pytest.raises(sf_core.UsageError, match="--updates_per_step would have no effect, because it belongs to SAC"):
        train_quickly(Aim, 1, algo=label, updates_per_step=2)


def test_a_stored_run_whose_label_was_sac_stays_ppo():
    train_quickly(Aim, 1)
    saved = json.loads((RUN / "config.json").read_text())
    del saved["updates_per_step"], saved["config_version"]
    (RUN / "config.json").write_text(json.dumps(saved | {"algo": "SAC"}))
    train_quickly(Aim, 512)
    assert checkpoints()[-1]["env_steps"] == 512 and not BUFFER.exists()
