import json
from pathlib import Path

import pytest
from running import RUN, average_reward, checkpoints
from toy_envs import Steady

import sf_core

FILE = """# One file for every command: é
env = "toy_envs:Steady-v0"
experiment = "filed"
train_for_env_steps = 2.56e2
serial_mode = true
batch_size = 64
encoder_mlp_layers = [8, 4]
gamma = 0.5
max_num_episodes = 3
num_workers = 1
trials = 7

[env_kwargs]
pay = 2
"""


def saved(name="filed"):
    return json.loads((RUN.with_name(name) / "config.json").read_text())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_one_file_serves_every_command_and_typed_flags_win(encoding, newline, capsys):
    Path("all.toml").write_text(FILE, encoding, newline=newline)
    assert sf_core.main(["train", "--config=all.toml", "--gamma=0.25"]) == 0
    assert (saved()["gamma"], saved()["encoder_mlp_layers"], saved()["env_kwargs"]) == (0.25, [8, 4], {"pay": 2})
    assert sf_core.main(["eval", "--config", "all.toml"]) == 0
    output, errors = capsys.readouterr()
    assert average_reward(output) == 10 and "(3 episodes" in output and errors == ""


def test_a_file_wins_over_the_saved_run_and_loses_to_arguments():
    Path("all.toml").write_text(FILE)
    assert sf_core.train(config="all.toml", gamma=0.25, preset="basic").mean_reward == 10
    sf_core.train(config=Path("all.toml"), train_for_env_steps=512)
    assert saved()["gamma"] == 0.5 and checkpoints(run=RUN.with_name("filed"))[-1]["env_steps"] == 512
    assert len(sf_core.evaluate("train_dir/filed", 2, config="all.toml").episodes) == 2

    result = sf_core.train(lambda pay: Steady(7, pay=pay), config="all.toml", experiment_dir="far/away")
    assert (result.mean_reward, result.run_dir) == (14, Path("far/away").absolute())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lerning_rate = 1", "In bad.toml, 'lerning_rate' is not a flag. Did you mean learning_rate"),
        ("--Learning-Rate = 1", "Did you mean learning_rate"),
        ("learning_rate = 'fast'", "In bad.toml, learning_rate must be a finite number, not 'fast'."),
        ("use_rnn = 1", "In bad.toml, use_rnn must be True or False"),
        ("rollout = 1.5", "rollout must be a whole number"),
        ("trials = 0", "trials must be at least 1"),
        ("[ppo]\ngamma = 0.9", "'ppo' is not a flag. Leave out that heading."),
        ("[optimizer]\ngamma = 0.9", "optimizer must be one of adam, lamb"),
        ("config = 'other.toml'", "names another file"),
        ("gamma: 0.9", "bad.toml cannot be read: Expected '=' after a key in a key/value pair (at line 2"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_the_key(line, message, capsys):
    Path("bad.toml").write_text(f"env = 'CartPole-v1'\n{line}\n")
    assert sf_core.main(["train", "--config=bad.toml"]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not RUN.parent.exists()
