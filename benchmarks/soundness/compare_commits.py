"""Show that a change to the code changes no result, by running two commits on this machine.

    python -m benchmarks compare_commits OLD [NEW]

NEW is the working tree unless it is given. It compares the checkpoints, curves and configs of short seeded runs, and
the config or the error message of 500 drawn commands. Naming one commit twice shows that each row repeats. A side takes
a few minutes, and a commit's results are kept in --train_dir. It needs the test extra.
"""

import argparse
import contextlib
import hashlib
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
RELEASED = ROOT / "tests" / "released_runs"
COMMANDS = 500
# These differ between any two runs, or say which code wrote a file.
IGNORED = {"run_id", "signatures", "git_hash", "config_version"}

SHARED = {"seed": 1, "train_for_env_steps": 4096, "deterministic": True, "compile": "off", "score_episodes": 0}
SAC = {"env": "Pendulum-v1", "algo": "SAC", "train_for_env_steps": 800, "critic_mlp_layers": [32]}
GAME = {"env": "pettingzoo_tictactoe", "batch_size": 128, "num_envs_per_worker": 8}
# Their policies swap weights at no fixed step, so they repeat only in one process.
SERIAL = {"deterministic": False, "serial_mode": True}
RUNS = {
    "CartPole": {"env": "CartPole-v1", "score_episodes": 4},
    "CartPole, compiled": {"env": "CartPole-v1", "compile": "on"},
    "Pendulum": {"env": "Pendulum-v1"},
    "Pendulum, compiled": {"env": "Pendulum-v1", "compile": "on"},
    "SAC": SAC,
    "SAC, compiled": SAC | {"compile": "on"},
    "vector env with truncations": {"env": "Pendulum-v1", "env_agents": 8},
    "attention": {"env": "CartPole-v1", "use_rnn": True},
    "V-trace with masks": {"env": "Taxi", "with_vtrace": True},
    "intrinsic reward": {"env": "MountainCar-v0", "intrinsic_reward": "on"},
    "Doom": {"env": "doom_basic", "rnn_size": 32, "batch_size": 128, "inference": "worker", "num_envs_per_worker": 2},
    "two agents": GAME,
    "PBT": SERIAL | {"env": "CartPole-v1", "num_policies": 3, "with_pbt": True, "rollout": 8, "batch_size": 32},
    "self-play": SERIAL | GAME | {"self_play": True},
}

ENVS = {
    "CartPole-v1": 30,
    "Pendulum-v1": 20,
    "FrozenLake-v1": 4,
    "minigrid:MiniGrid-Empty-5x5-v0": 6,
    "Hopper-v5": 6,
    "pettingzoo_tictactoe": 4,
    "doom_basic": 2,
    "doom_deadly_corridor": 1,
}
STORED = ("format_1", "ppo_4659542", "sac_4659542")
CHOICES = {
    "preset": ["basic", "sample_factory", "fast"],
    "algo": ["PPO", "SAC", "SAC"],
    "train_for_env_steps": [200_000, 1_000_000, 3_000_000],
    "use_rnn": [True],
    "rnn_size": [32, 64],
    "rnn_type": ["gru", "attention"],
    "attention_window": [8, 64],
    "encoder_mlp_layers": [[32], [256, 256]],
    "encoder_conv_architecture": ["convnet_simple"],
    "rollout": [16, 24, 64],
    "recurrence": [-1, 8],
    "batch_size": [64, 200, 1024],
    "num_batches_per_epoch": [1, 3],
    "num_epochs": [2, 4],
    "gamma": [0.95, 0.98],
    "learning_rate": [1e-4],
    "entropy_floor": [0.0, 0.5],
    "with_vtrace": [True],
    "vtrace_c": [0.5],
    "n_step": [1],
    "async_rl": [False],
    "num_workers": [1, 3, 32],
    "num_envs_per_worker": [2, 32],
    "env_agents": [4, 100],
    "inference": ["worker"],
    "num_policies": [2],
    "eval_every_env_steps": [1000],
}


class ConfigWritten(BaseException):
    """Ends a run as soon as its config is decided."""


def observe_runs():
    import sf_core

    results = {}
    for name, flags in RUNS.items():
        results[name] = describe_run(sf_core.train(**SHARED | flags, experiment=name).run_dir)
    for name in ("CartPole", "SAC", "PBT", "self-play"):
        flags = SHARED | RUNS[name]
        flags["train_for_env_steps"] *= 2
        results[f"{name}, resumed"] = describe_run(sf_core.train(**flags, experiment=name).run_dir)

    demonstrations = list(sf_core.collect("train_dir/Pendulum", steps=1024, seed=1))
    clone = sf_core.clone("Pendulum-v1", demonstrations, experiment="clone", seed=1, clone_epochs=2, compile="off")
    results["clone"] = describe_run(clone.run_dir)
    run = sf_core.train(**SHARED, warm_start="train_dir/clone", critic_warmup_env_steps=1, experiment="warm")
    results["warm start from a clone"] = describe_run(run.run_dir)

    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = [f"--{name}={value}" for name, value in SHARED.items()]
    command = [*launcher, "-m", "sf_core", "train", "--env=CartPole-v1", "--experiment=ranks", *flags]
    subprocess.run(command, check=True, stdout=sys.stdout)
    results["two ranks"] = describe_run(Path("train_dir/ranks"))
    return results


def describe_run(folder):
    """Return a run's config, the tags of its curves, and a digest of each entry in its latest checkpoints."""
    import torch

    import sf_core

    described = read_config(folder / "config.json")
    if (folder / ".summary").exists():
        described["tags"] = sorted({row["tag"] for row in sf_core.load_curves(folder)})
    for policy in sorted(folder.glob("checkpoint_p*")):
        checkpoint = torch.load(max(policy.glob("checkpoint_*.pth")), weights_only=True)
        for key in checkpoint.keys() - IGNORED:
            text = json.dumps(checkpoint[key], sort_keys=True, default=lambda tensor: tensor.numpy().tobytes().hex())
            described[f"{policy.name}/{key}"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return described


def read_config(path):
    return {name: value for name, value in json.loads(path.read_text()).items() if name not in IGNORED}


def draw_command(seed):
    """Return some flags, the number of CPUs, and the stored run to resume, if any."""
    rng = random.Random(seed)
    flags = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.09}
    start = rng.choices(["new", "resume", "warm start"], [7, 2, 1])[0]
    stored = rng.choice(STORED)
    if start == "new":
        flags["env"] = rng.choices(list(ENVS), list(ENVS.values()))[0]
    elif start == "resume":
        flags.setdefault("train_for_env_steps", 500_000)
    else:
        flags["warm_start"] = str(RELEASED / stored)
    return flags, rng.choice([1, 2, 6, 16, 32, 96]), stored if start == "resume" else None


def observe_commands():
    import sf_core

    replace = Path.replace

    def stop_at_config(source, target):
        if Path(target).name == "config.json":
            raise ConfigWritten(read_config(source))
        return replace(source, target)

    results = {}
    for seed in range(COMMANDS):
        flags, cpus, stored = draw_command(seed)
        shutil.rmtree("train_dir", ignore_errors=True)
        if stored:
            shutil.copytree(RELEASED / stored, "train_dir/run")
        name = f"{json.dumps(flags)} on {cpus} CPUs, resuming {stored}"
        seeded = flags if stored else flags | {"seed": 1}
        with (
            mock.patch("os.sched_getaffinity", return_value=set(range(cpus))),
            mock.patch("pathlib.Path.replace", stop_at_config),
        ):
            try:
                sf_core.train(**seeded, experiment="run", compile="off")
            except ConfigWritten as written:
                results[name] = written.args[0]
            except sf_core.UsageError as error:
                results[name] = {"error": str(error).replace(str(Path.cwd()), "")}
    return results


def observe(part, output):
    """Run one part with whichever sample-forge is first on the path, and write its results."""
    from sf_core.processes.spawning import fork_server

    logging.disable(logging.WARNING)
    with fork_server(), output.with_suffix(".log").open("w") as log, contextlib.redirect_stdout(log):
        results = observe_runs() if part == "runs" else observe_commands()
    output.write_text(json.dumps(results))


def results_of(commit, part, folder, side):
    """Return one part's results for a commit, or for the working tree if that is None."""
    if commit:
        commit = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True).strip()
    output = folder / f"{commit or 'tree'}-{side}-{part}.json"
    if not (commit and output.exists()):
        with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as work:
            if commit:
                archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
                subprocess.run(["tar", "-x"], input=archive, cwd=code, check=True)
            environment = os.environ | {"PYTHONPATH": code if commit else str(ROOT), "PYTHONSAFEPATH": "1"}
            command = [sys.executable, __file__, "--observe", part, str(output)]
            subprocess.run(command, cwd=work, env=environment, check=True)
    return json.loads(output.read_text())


def differences(old, new):
    """Yield a line for each row that differs. If one side refused the command, that is all it shows."""
    for row, before in old.items():
        after = new[row]
        names = ["error"] if "error" in before | after else sorted(before | after)
        changed = [name for name in names if before.get(name) != after.get(name)]
        if changed:
            yield f"{row}: " + "; ".join(f"{name} {before.get(name)} -> {after.get(name)}" for name in changed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--only", nargs="+", choices=["runs", "commands"], default=["runs", "commands"])
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir" / "compare_commits")
    arguments = parser.parse_args()
    folder = arguments.train_dir.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    differing = 0
    for part in arguments.only:
        old = results_of(arguments.old, part, folder, "old")
        lines = list(differences(old, results_of(arguments.new, part, folder, "new")))
        print(*lines, f"{len(lines)} of {len(old)} {part} differ.", sep="\n", flush=True)
        differing += len(lines)
    sys.exit(bool(differing))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--observe"]:
        observe(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
