"""Running the product as its users do: a command in this process, or a process of its own."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import gymnasium as gym
import psutil
import torch

import sf_core
from sf_core.config.flags import check_known_flags
from sf_core.config.sections import Config
from sf_core.envs.family import NoOptions
from sf_core.envs.spec import EnvSpec
from sf_core.settings.algorithms import ALGORITHM_SECTIONS, training_flags
from sf_core.storage.summaries import read_curve

TESTS = Path(__file__).parent
ROOT = TESTS.parent
RUN = Path("train_dir/default_experiment")
RECALL = {
    "env": "toy_envs:Recall-v0",
    "preset": "basic",
    "use_rnn": True,
    "rnn_size": 32,
    "encoder_mlp_layers": 32,
    "rollout": 8,
    "batch_size": 256,
    "num_batches_per_epoch": 1,
    "num_epochs": 1,
    "actor_critic_share_weights": True,
    "learning_rate": 3e-3,
    "ppo_clip_ratio": 0.2,
    "train_for_env_steps": 25_000,
    "seed": 1,
}
ENDLESS = RECALL | {"train_for_env_steps": 10**9, "compile": "off"}  # it is soon stopped, so compiling is waste
FAULTY = ENDLESS | {"env": "toy_envs:Faulty-v0", "num_workers": 1}
SMALL_SAC = {"algo": "SAC", "encoder_mlp_layers": 32, "critic_mlp_layers": 64, "batch_size": 64, "seed": 1}
SMALL_SAC |= {"learning_rate": 5e-3, "critic_warmup_env_steps": 100}
AIM = SMALL_SAC | {"env": "toy_envs:Aim-v0", "train_for_env_steps": 1600}
SMALL_DOOM = {"env": "doom_basic", "num_workers": 1, "num_envs_per_worker": 2, "batch_size": 32, "rnn_size": 16}
TRUST = ["--trust_author"] * (torch.__version__ < "2.10")  # what a download needs there
PROMISED_SECONDS = 10
QUICK = {"serial_mode": True, "seed": 1, "rollout": 8, "batch_size": 128, "num_batches_per_epoch": 2}


def spec_like(has_images, num_agents=1):
    observations = gym.spaces.Box(0, 255, (3, 72, 128) if has_images else (4,), "uint8")
    return EnvSpec(observations, gym.spaces.Discrete(2), num_agents=num_agents)


def train_quickly(env, steps, **flags):
    """In this process, with small batches; the rest is the defaults."""
    is_stopped_early = {"compile": "off"} if steps >= 10**6 else {}
    return sf_core.train(env, train_for_env_steps=steps, **QUICK | is_stopped_early | flags)


def curve(tag, run=RUN, policy=0):
    return [point.value for point in read_curve(run / ".summary" / str(policy), tag)]


def run_python(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(TESTS), **environment}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def as_arguments(flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def run_command(command, **flags):
    return sf_core.main([command, *as_arguments(flags)])


def average_reward(output):
    return float(re.search(r"^Avg episode reward: (\S+), avg true_objective: \S+$", output, re.MULTILINE)[1])


def checkpoints(pattern="checkpoint_*.pth", run=RUN, policy=0):
    return [torch.load(path, weights_only=True) for path in sorted((run / f"checkpoint_p{policy}").glob(pattern))]


def is_learning():
    return bool(list(RUN.glob("checkpoint_p0/*.pth")))


def pid_of(name, run=RUN):
    """The newest process of that name."""
    return int(re.findall(rf"Started the {name} as process (\d+)", (run / "sf_log.txt").read_text())[-1])


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


@functools.cache
def may_mount():
    trial = [*with_shared_memory_in("/dev/shm"), "true"]
    return bool(shutil.which("unshare")) and subprocess.run(trial, capture_output=True).returncode == 0


def with_shared_memory_in(folder):
    """A prefix for a command. The machine's /dev/shm is shared with the tests that run beside this one."""
    return ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /dev/shm && exec "$@"', str(folder)]


class Program:
    """`python -m MODULE` in a process group of its own, as a terminal would start it."""

    def __init__(self, module, *arguments, prefix=(), **flags):
        self._mark = uuid.uuid4().hex  # inherited by all that it starts, so orphans can be found
        self._output = Path.cwd().with_name(f"{self._mark}.txt")
        environment = {**os.environ, "PYTHONPATH": str(TESTS), "TEST_MARK": self._mark}
        command = [*prefix, sys.executable, "-m", module, *arguments, *as_arguments(flags)]
        with self._output.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def wait(self):
        return self.process.wait(200)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def run_program(module, *arguments, **flags):
    with Program(module, *arguments, **flags) as program:
        return program.wait(), program.output


def digests(*programs):
    return [digest for each in programs for digest in re.findall(r"^Weights digest: ([0-9a-f]+)$", each.output, re.M)]


def config_with(**values):
    """A config with these values and the flags' own defaults, as an algorithm gets it."""
    check_known_flags(values, training_flags())
    return Config.build(values, ALGORITHM_SECTIONS, NoOptions)
