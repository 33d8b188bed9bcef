"""The six layers of the settings, and the upgrade of stored ones."""

import json
import random
from pathlib import Path

import pytest
from running import RUN, run_command, run_python, spec_like, train_quickly

import sf_core
from sf_core import UsageError
from sf_core.commands import for_training
from sf_core.envs.registry import family_of
from sf_core.processes.machine import Cpus
from sf_core.settings.loading import load_settings
from sf_core.settings.resolve import Layer, ProbedEnv, Sources, resolve


def resolved(env="CartPole-v1", spec=None, num_envs=1, **layers):
    probed = ProbedEnv(spec or spec_like(False), num_envs=num_envs)
    return resolve(Sources(env, family_of(env), probed=probed, **layers))


def store(**values):
    (RUN / "checkpoint_p0").mkdir(parents=True)
    (RUN / "config.json").write_text(json.dumps({"env": "Pendulum-v1", "versions": {}} | values))


def test_each_flag_has_the_value_and_the_name_of_the_highest_layer_that_sets_it():
    result = resolved(
        "Hopper-v5",
        stored={"algo": "SAC", "gamma": 0.1, "n_step": 1, "adam_eps": 0.1},
        file={"n_step": 2, "adam_eps": 0.2},
        typed={"adam_eps": "0.3"},
    )
    expected = {
        "adam_beta1": (0.9, Layer.DEFAULT),
        "rollout": (16, Layer.ALGORITHM),  # MuJoCo's 128 was tuned for PPO.
        "train_for_env_steps": (1_000_000, Layer.RECIPE),
        "gamma": (0.1, Layer.STORED),
        "n_step": (2, Layer.FILE),
        "adam_eps": (0.3, Layer.TYPED),
    }
    assert {name: (result.config.flat()[name], result.origin(name)) for name in expected} == expected
    assert {name: change[1:] for name, change in result.changes().items()} == {"n_step": (1, 2), "adam_eps": (0.1, 0.3)}


def test_a_config_file_is_a_layer_of_its_own_and_the_log_names_each_layer():
    Path("mine.toml").write_text("gamma = 0.5\nadam_eps = 0.1\n")
    flags, _ = for_training({"env": "CartPole-v1", "config": "mine.toml", "adam_eps": 0.2}, {})
    origin = load_settings(flags).resolved.origin
    assert (origin("gamma"), origin("adam_eps")) == (Layer.FILE, Layer.TYPED)

    train_quickly("CartPole-v1", 1, config="mine.toml", adam_eps=0.2)
    log = (RUN / "sf_log.txt").read_text()
    assert "From the config file: gamma\n" in log and "From the recipe: " in log


CHOICES = {
    "algo": ["SAC"],
    "preset": ["basic", "sample_factory"],
    "train_for_env_steps": [1000, 3_000_000],
    "use_rnn": [True],
    "rnn_size": [32],
    "attention_window": [8, 64],
    "encoder_mlp_layers": [(256, 256)],
    "rollout": [16, 64],
    "batch_size": [128, 1024],
    "num_batches_per_epoch": [2],
    "gamma": [0.9],
    "eval_every_env_steps": [1000],
}


@pytest.mark.parametrize("seed", range(10))
def test_typing_the_values_that_flags_have_anyway_changes_nothing(seed):
    rng = random.Random(seed)
    for _ in range(15):
        env = rng.choice(["CartPole-v1", "CartPole-v1", "CartPole-v1", "Hopper-v5", "doom_basic"])
        spec = spec_like(env == "doom_basic" or rng.random() < 0.2, rng.choice([1, 1, 4, 100]))
        num_envs = rng.choice([1, 16, 32, 200])
        typed = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}
        first = resolved(env, spec, num_envs, typed=typed).config.flat()
        again = {name: value for name, value in first.items() if rng.random() < 0.3}
        assert resolved(env, spec, num_envs, typed=typed | again).config.flat() == first, (env, typed)


def test_workers_get_the_same_batch_whether_the_layout_or_the_user_chose_them(monkeypatch):
    def config_of(cpus, **flags):
        def stop(job):
            raise LookupError(job.layout.num_envs, job.config.batch, job.trajectories_per_batch)

        monkeypatch.setattr(Cpus, "detect", lambda: Cpus(tuple(range(cpus)), cpus))
        monkeypatch.setattr("sf_core.launch.preparation._check_resources", stop)
        with pytest.raises(LookupError) as stopped:
            sf_core.train("CartPole-v1", **flags)
        return stopped.value.args

    assert config_of(32) == config_of(2, num_workers=32) == config_of(2, num_envs_per_worker=16)
    assert config_of(32)[0] == config_of(32)[2] == 32


def test_a_batch_that_does_not_fit_is_refused_and_not_replaced():
    with pytest.raises(UsageError, match=r"--batch_size x --num_batches_per_epoch \(1600\).*--rollout \(128\)"):
        resolved(typed={"batch_size": 200})


@pytest.mark.parametrize(("gamma", "final_gamma"), [({}, 0.99), ({"gamma": 0.95}, 0.99), ({"gamma": 0.9}, None)])
def test_a_familys_discount_has_its_schedule_and_any_other_stays_constant(gamma, final_gamma):
    assert resolved("doom_basic", spec_like(True), typed=gamma).config.rewards.final_gamma == final_gamma


@pytest.mark.parametrize(
    ("stored", "algo"),
    [
        ({"algo": "my label", "updates_per_step": 1}, "APPO"),
        ({"algo": "SAC"}, "APPO"),
        ({"algo": "sac", "updates_per_step": 1}, "SAC"),
    ],
)
def test_a_stored_label_becomes_the_algorithm_that_was_trained(stored, algo):
    store(**stored, fused_optimizer=True, cli_args={"fused_optimizer": True})
    saved = load_settings({}).to_save()
    assert (saved["algo"], saved["config_version"], saved["cli_args"]) == (algo, 4, {})
    assert "fused_optimizer" not in saved


@pytest.mark.parametrize("version", [5, 0, "2", None])
def test_a_config_of_an_unknown_version_is_refused_and_kept(version, capsys):
    store(config_version=version)
    before = (RUN / "config.json").read_text()
    assert run_command("train") == 2
    assert "Upgrade sample-forge" in capsys.readouterr().err and (RUN / "config.json").read_text() == before


def test_a_stored_doom_run_keeps_its_fading_balance_loss():
    store(env="doom_basic", algo="APPO", balance_loss_coeff=0.3, balance_env_steps=160_000)
    flags = load_settings({}).config.flat()
    assert (flags["balance_information"], flags["balance_env_steps"]) == (0, 160_000)
    flags = load_settings({"env": "doom_basic", "experiment": "new"}).config.flat()
    assert (flags["balance_information"], flags["balance_env_steps"]) == (0.5, None)


def test_a_warm_start_with_another_algorithm_gets_that_ones_defaults():
    store(algo="APPO", summary_every_env_steps=None, critic_warmup_env_steps=0, rollout=128, config_version=2)
    config = load_settings({"warm_start": RUN, "experiment": "new", "algo": "SAC"}).for_env(spec_like(False)).config
    assert (config.batch.rollout, config.optimizer.critic_warmup_env_steps) == (16, 500)
    assert config.saving.summary_every_env_steps is None


def test_a_plain_run_imports_no_optional_feature_and_no_other_algorithm():
    program = "import sys, sf_core; sf_core.train('CartPole-v1', train_for_env_steps=1, quiet=True, serial_mode=True)"
    modules = run_python("-c", f"{program}; print(*sys.modules)").stdout.split()
    optional = ("population", "distributed", "evaluation.periodic", "imitation", "playback", "tuning", "sac.sac")
    assert "sf_core.ppo.ppo" in modules
    assert [name for name in modules if name.startswith(tuple(f"sf_core.{each}" for each in optional))] == []


def test_flags_are_checked_before_pytorch_is_imported():
    commands = [["train", "--env=CartPole-v1", "--rollout=7"], ["train", "--env=Misspelt-v1"], ["enjoy"]]
    program = f"import sys, sf_core; print([sf_core.main(each) for each in {commands}], 'torch' in sys.modules)"
    assert run_python("-c", program).stdout == "[2, 2, 2] False\n"
