"""Installing the peers, and running any of the tools once while its progress and memory are watched."""

import contextlib
import importlib.util
import json
import os
import re
import runpy
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.peers.workloads import BASELINES, OURS, REJAX, RSL_RL, SAMPLE_FACTORY, SBX, Flags
from benchmarks.reporting import ROOT
from benchmarks.soundness.watched_run import roles_in
from sf_core.storage.summaries import Point, read_curve

PEERS = ROOT / "benchmarks" / ".peers"
PACKAGES = {
    SAMPLE_FACTORY: ["sample-factory==2.1.1", "vizdoom", "mujoco==3.1.6", "shimmy[atari]<1", "imageio", "pygame-ce"],
    BASELINES: [
        *("stable-baselines3", "sb3-contrib", "tensorboard"),
        *("vizdoom", "gymnasium[mujoco]", "ale-py", "opencv-python-headless"),
        *("psutil", "threadpoolctl"),  # it imports our envs
    ],
    SBX: ["sbx-rl==0.28.0", "tensorboard", "gymnasium[mujoco]"],
    REJAX: ["rejax==0.1.3", "tensorboardX"],
    RSL_RL: ["rsl-rl-lib==6.1.0", "psutil"],
}
OVERRIDES = {REJAX: ["gymnax==0.0.9"]}  # the version that it asks for does not run on today's JAX
SCRIPTS = {BASELINES: "baselines_training.py", SBX: "baselines_training.py", REJAX: "rejax_training.py"}
MEMORY_SECONDS = 3.0  # reading it costs the run about 1%
WARM_UP_SHARE = 0.2


@dataclass(frozen=True)
class Run:
    folder: Path
    launched_at: float
    seconds: float  # from launch to exit
    pid: int
    peak_memory: dict[tuple[int, str], int]  # bytes of proportional set size, by id and name, when the sum was highest

    @property
    def run_dir(self) -> Path:
        return self.folder / "train_dir" / "default_experiment"

    def curve(self, tag: str) -> list[Point]:
        return read_curve(self.run_dir / ".summary" / "0", tag)

    def speed(self) -> float:
        """The slope of frames learned from against wall time, from any tool's TensorBoard events alike."""
        first_seen: dict[int, float] = {}
        curve = self.curve("perf/_fps")
        for point in curve:
            if point.env_steps > WARM_UP_SHARE * curve[-1].env_steps:
                first_seen.setdefault(point.env_steps, point.wall_time)
        return statistics.linear_regression(list(first_seen.values()), list(first_seen)).slope

    def seconds_to_first_update(self) -> float:
        return self.curve("train/loss")[0].wall_time - self.launched_at

    def memory_by_role(self) -> Counter[str]:
        """Of a run of ours, as `time_shares` is."""
        role_of, sizes = roles_in((self.run_dir / "sf_log.txt").read_text(), self.pid), Counter[str]()
        for process, size in self.peak_memory.items():
            sizes[role_of(*process)] += size
        return sizes

    def time_shares(self) -> dict[str, dict[str, float]]:
        """The report at the end of the run: percentages by role and activity, averaged over the role's processes."""
        report = (self.folder / "output.txt").read_text().rpartition("Where the time went:")[2]
        processes = re.findall(r"^  ([a-z ]+?)(?: \d+)?: .*\n((?:    .*\n)*)", report, re.MULTILINE)
        counts, shares = Counter(role for role, _ in processes), defaultdict(Counter)
        for role, lines in processes:
            shares[role].update({what: int(share) / counts[role] for share, what in re.findall(r"(\d+)% (.+)", lines)})
        return shares


def python_of(tool: str, device: str = "cpu") -> Path:
    """A peer is installed into a virtual environment of its own on first use."""
    if tool == OURS:
        return Path(sys.executable)
    folder = PEERS / f"{tool.lower().replace(' ', '-')}-{device}"
    if not (folder / "installed").exists():
        print(f"Installing {tool} into {folder}", flush=True)
        quickstart = runpy.run_path(str(ROOT / "quickstart.py"))
        build = quickstart["torch_build"]() if device == "gpu" else "cpu"
        quickstart["make_environment"](folder, *PACKAGES[tool], build=build)
        for package in OVERRIDES.get(tool, ()):
            subprocess.run([folder / "bin" / "pip", "install", "--quiet", "--no-deps", package], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run(
    tool: str, flags: Flags, folder: Path, peer_script: str = "", stop_when: Callable[[str], bool] | None = None
) -> Run:
    """It runs in `folder`, not in the checkout: Sample Factory has a package named sf_examples too."""
    python, environment = str(python_of(tool, str(flags.get("device", "cpu")))), dict(os.environ)
    if tool == OURS:
        command = [python, "-m", "sf_core", "train", *_arguments({"experiment_summaries_interval": 0.2} | flags)]
    elif tool == SAMPLE_FACTORY:
        command = [python, "-I", "-m", peer_script, *_arguments({"experiment_summaries_interval": 1} | flags)]
        if ours := importlib.util.find_spec("ale_py"):  # its older ale-py ships no games
            environment["ALE_PY_ROM_DIR"] = str(Path(str(ours.origin)).with_name("roms"))
    else:
        command = [python, str(Path(__file__).with_name(SCRIPTS[tool])), json.dumps(flags | {"tool": tool})]
        environment |= {"PYTHONPATH": str(ROOT), "XLA_FLAGS": str(flags.get("xla_flags", ""))}

    folder.mkdir(parents=True, exist_ok=True)
    log, launched_at, peak = folder / "output.txt", time.time(), {}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while process.poll() is None:
            peak = max(peak, _memory_of_tree(process.pid), key=lambda sizes: sum(sizes.values()))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(MEMORY_SECONDS)
            if stop_when and stop_when(log.read_text()):
                process.terminate()
                process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # engines that a peer left behind
    if process.returncode not in (0, 128 + signal.SIGTERM if stop_when else 0):
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return Run(folder, launched_at, time.time() - launched_at, process.pid, peak)


def _arguments(flags: Flags) -> list[str]:
    return [
        str(word)
        for name, value in flags.items()
        for word in (f"--{name}", *(value if isinstance(value, tuple) else [value]))
    ]


def _memory_of_tree(pid: int) -> dict[tuple[int, str], int]:
    sizes = {}
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                sizes[process.pid, process.name()] = process.memory_full_info().pss
    return sizes
