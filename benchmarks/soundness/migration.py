"""Pass agents between Sample Factory 2.1.1 and us, in both directions, and compare the two tools' Doom envs.

    python -m benchmarks migration

It installs Sample Factory in a virtual environment of its own, and takes 15 to 30 minutes.
`--only fixtures` writes the small runs in tests/sample_factory_runs afresh.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

from benchmarks.peers.contenders import python_of, run
from benchmarks.peers.workloads import OURS, SAMPLE_FACTORY
from benchmarks.reporting import ROOT, evaluate, run_command, table, with_standard_error, write_section
from sf_envs.doom import make_doom_env
from sf_envs.doom.settings import DoomOptions

sys.path.append(str(ROOT / "tests"))
from expected_outputs import largest_difference

EPISODES = 100
ONE_PROCESS = {"device": "cpu", "seed": 1, "serial_mode": True, "async_rl": False, "num_workers": 1}
ONE_PROCESS |= {"num_envs_per_worker": 8, "worker_num_splits": 1, "train_dir": "train_dir"}
AGENTS = {
    "doom_basic": {
        **{"encoder_conv_architecture": "convnet_impala", "encoder_conv_mlp_layers": 128, "rnn_size": 64},
        **{"batch_size": 256, "learning_rate": 1e-3, "train_for_env_steps": 200_000},
    },
    "mujoco_hopper": {"batch_size": 256, "learning_rate": 1e-3, "train_for_env_steps": 150_000},
}
BRIEFLY = {"batch_size": 256, "num_batches_per_epoch": 1, "rollout": 32, "train_for_env_steps": 2000}
BRIEFLY |= {"keep_checkpoints": 1, "stats_avg": 2, "save_best_after": 0, "save_best_every_sec": 1}
FIXTURES = {
    "doom_battle": {
        **{"res_w": 24, "res_h": 20, "encoder_conv_architecture": "convnet_impala", "encoder_conv_mlp_layers": 8},
        **{"rnn_size": 4, "normalize_input_keys": "measurements"},
    },
    "mujoco_hopper": {
        **{"use_rnn": True, "recurrence": 32, "rnn_type": "lstm", "rnn_num_layers": 2, "rnn_size": 4},
        **{"encoder_mlp_layers": 8, "decoder_mlp_layers": 6},
        **{"continuous_tanh_scale": 0.5, "optimizer": "lamb", "train_for_env_steps": 12_000},
    },
    "mujoco_reacher": {"encoder_mlp_layers": 8, "actor_critic_share_weights": False, "adaptive_stddev": True},
}
RESNET = {"encoder_conv_architecture": "resnet_impala", "res_w": 32, "res_h": 24, "rnn_size": 16}
SCENARIOS = """basic health_gathering health_gathering_supreme two_colors_easy two_colors_hard my_way_home
    my_way_home_flat_actions deadly_corridor defend_the_center defend_the_center_flat_actions defend_the_line battle
    battle2 benchmark deathmatch_bots duel_bots"""


def train(tool: str, env: str, flags: dict, scratch: Path) -> Path:
    script = "sf_examples.vizdoom.train_vizdoom" if env.startswith("doom") else "sf_examples.mujoco.train_mujoco"
    preset = {"preset": "sample_factory"} if tool == OURS else {}
    return run(
        tool, {"env": env, **ONE_PROCESS, **flags, **preset}, Path(tempfile.mkdtemp(dir=scratch)), script
    ).run_dir


def ask_them(scratch: Path, *arguments: object, own_files: bool = False) -> str:
    """On this PyTorch, Sample Factory reads its own checkpoints only without restriction. They were made just now."""
    command = [
        python_of(SAMPLE_FACTORY),
        "-I",
        ROOT / "benchmarks" / "peers" / "in_sample_factory.py",
        *map(str, arguments),
    ]
    environment = os.environ | ({"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if own_files else {})
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout.strip().rpartition("\n")[2]


def exchange_agents(scratch: Path) -> None:
    rows = []
    for tool in (SAMPLE_FACTORY, OURS):
        for env, flags in AGENTS.items():
            run_dir, own = train(tool, env, flags, scratch), tool == SAMPLE_FACTORY
            ask_them(scratch, "outputs", run_dir, own_files=own)
            difference = largest_difference(run_dir)
            ways = ([], ["--eval_env_frameskip=4"]) if env.startswith("doom") else ([],)
            theirs = [float(ask_them(scratch, "score", run_dir, EPISODES, *way, own_files=own)) for way in ways]
            ours = evaluate(run_dir, EPISODES)
            run_command("export", run_dir)
            run_command("train", run_dir, f"--train_for_env_steps={1.25 * flags['train_for_env_steps']}")
            rows.append([f"`{env}`", tool, f"{difference:.0e}", " / ".join(f"{each:.2f}" for each in theirs)])
            rows[-1] += [summary(ours), summary(evaluate(run_dir, EPISODES))]
            print(*rows[-1], flush=True)
    differences = []
    for env, flags in (*FIXTURES.items(), ("doom_basic", RESNET)):
        for tool in (SAMPLE_FACTORY, OURS):
            run_dir = train(tool, env, BRIEFLY | flags, scratch)
            ask_them(scratch, "outputs", run_dir, own_files=tool == SAMPLE_FACTORY)
            differences.append(largest_difference(run_dir))
    header = ["Env", "Trained by", "Outputs differ by", "Reward there", "Reward here", "After a quarter more here"]
    write_section(
        "migration_agents",
        table(header, rows),
        "Briefly trained agents with measurements, a ResNet, a separate critic or a two-layer LSTM differ by at most "
        f"{max(differences):.0e}, in either direction.",
    )


def summary(rewards: list[float]) -> str:
    return with_standard_error(rewards, 2)


def compare_frames(scratch: Path) -> None:
    rows = []
    for name in SCENARIOS.split():
        ask_them(scratch, "frames", f"doom_{name}", scratch / "frames.npz")
        theirs = dict(np.load(scratch / "frames.npz"))
        steps, pixels, numbers = replay(f"doom_{name}", theirs)
        rows.append([f"`{name}`", steps, f"{pixels:.3%}" if pixels else "none", f"{numbers:.6f}"])
        print(*rows[-1], flush=True)
    header = ["`doom_…`", "Steps", "Pixels that differ", "Largest difference in any number"]
    write_section("migration_frames", table(header, rows))


def replay(name: str, theirs: dict[str, np.ndarray]) -> tuple[int, float, float]:
    pixels, numbers = [], [0.0]
    with make_doom_env(name, DoomOptions()) as env:
        for index, seed in enumerate(theirs["seed"]):
            step = {key: values[index] for key, values in theirs.items()}
            if index == 0 or theirs["done"][index - 1]:
                # The engine's seed is drawn from this, and so are the one map and the one skill.
                env.np_random = mock.Mock(integers=lambda count, seed=seed: seed % count)
                (obs, info), reward, done = env.reset(), 0.0, False
            else:
                obs, reward, terminated, truncated, info = env.step(step["action"])
                done = terminated or truncated
            numbers.append(float(done != step["done"]))
            if done:
                numbers.append(np.nan_to_num(abs(info["true_objective"] - step["objective"])))
                if name.endswith("_bots"):
                    break
                continue
            obs = obs if isinstance(obs, dict) else {"obs": obs}
            pixels.append((obs["obs"] != step["obs"]).any(0).mean())
            if index > 1 and not theirs["done"][index - 2]:  # Sample Factory does not shape an episode's first step.
                numbers.append(abs(reward - step["reward"]))
            if "measurements" in obs:
                numbers.append(np.abs(obs["measurements"] - step["measurements"]).max())
    return len(pixels), fmean(pixels), max(numbers)


def write_fixtures(scratch: Path) -> None:
    for env, flags in FIXTURES.items():
        run_dir = train(SAMPLE_FACTORY, env, BRIEFLY | flags, scratch)
        ask_them(scratch, "outputs", run_dir, own_files=True)
        shutil.rmtree(fixture := ROOT / "tests" / "sample_factory_runs" / env, ignore_errors=True)
        shutil.copytree(run_dir, fixture, ignore=shutil.ignore_patterns(".summary", "sf_log.txt", "best_*", "git.diff"))


def main() -> None:
    parts = {"agents": exchange_agents, "frames": compare_frames, "fixtures": write_fixtures}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=["agents", "frames"])
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
