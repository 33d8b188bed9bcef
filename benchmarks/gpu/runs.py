"""The benchmark's rows. Each is a program of its own, since a CUDA error spoils its process and a hang must end."""

import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers.workloads import DRONES, LEGGED_LAYERS, as_in_rsl_rl
from benchmarks.reporting import ROOT
from sf_core.storage.checkpoints import CheckpointStore
from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import read_curve

ENV = "doom_health_gathering_supreme"
USUAL_FLAGS = "--seed=1", "--experiment_summaries_interval=0.2", "--max_restarts=0", "--score_episodes=0"
RSL_RL_UPDATES = 30
SPARE_SECONDS = 75  # for a program to start and to stop
WHOLE_RUN_MEASUREMENTS = 7  # the default run gets as long as this many
WARM_UP_SHARE = 0.2

Figures = dict[str, Any]


class Runs:
    """Each speed comes with its share of a baseline: for Doom the bare simulation, and for the drones rsl_rl."""

    def __init__(
        self, scratch: Path, device: str, doom_flags: list[str], copies: int, seconds: float, deadline: float
    ) -> None:
        self._scratch = scratch
        self._device = device
        self._doom_flags = [f"--device={device}", *doom_flags]
        self._copies = copies
        self._seconds = seconds
        self._deadline = deadline
        self._output = scratch / "output.txt"
        self._numbers = itertools.count()
        self._simulation_fps = 0.0
        self._rsl_rl_fps = 0.0

    def compare(self, what: str, *flags: str, ranks: int = 0) -> Figures:
        launcher = [
            "torch.distributed.run",
            "--standalone",
            "--local_addr=127.0.0.1",
            f"--nproc_per_node={ranks}",
            "-m",
        ]
        self._run(*(launcher if ranks else []), "benchmarks.gpu.comparison", what, *self._doom_flags, *flags)
        figures = self._printed_figures()
        among = f", among {ranks} rank{'s' if ranks > 1 else ''}" if ranks else ""
        return figures | {"notes": f"differs from the CPU's by {figures['relative_error']:.1e}{among}"}

    def simulate(self) -> Figures:
        self._run("benchmarks.gpu.simulation", str(self._seconds / 2))
        figures = self._printed_figures()
        self._simulation_fps = figures["fps"]
        return figures

    def rsl_rl(self) -> Figures:
        work = {"seed": 1, "copies": self._copies, "device": self._device, "layers": LEGGED_LAYERS, "score_every": 0}
        self._run("benchmarks.peers.rsl_rl_training", json.dumps(work | {"updates": RSL_RL_UPDATES}))
        points = self._printed_figures()["points"][1:]
        seconds, steps = ([point[name] for point in points] for name in ("seconds", "steps"))
        self._rsl_rl_fps = statistics.linear_regression(seconds, steps).slope
        return {"fps": self._rsl_rl_fps}

    def drones(self, *flags: str) -> Figures:
        work = as_in_rsl_rl(self._copies, LEGGED_LAYERS)
        own = f"--env={DRONES}", f"--env_kwargs=num_envs={self._copies}", f"--device={self._device}", *work, *flags
        return self._timed(own, self._seconds, self._rsl_rl_fps)

    def speed(self, *flags: str, seconds: float | None = None) -> Figures:
        return self._timed([f"--env={ENV}", *self._doom_flags, *flags], seconds or self._seconds, self._simulation_fps)

    def _timed(self, flags: Sequence[str], seconds: float, baseline: float) -> Figures:
        name = f"speed{next(self._numbers)}"
        command = "sf_core", "train", f"--experiment={name}", *USUAL_FLAGS, f"--train_for_seconds={seconds}", *flags
        said = self._run(*command, seconds=seconds)
        points = read_curve(self._folder(name).summaries, "perf/_fps")
        times: dict[int, float] = {}  # when each count of frames was first seen
        for point in points:
            if point.env_steps > WARM_UP_SHARE * points[-1].env_steps:
                times.setdefault(point.env_steps, point.wall_time)
        if len(times) < 2:
            raise RuntimeError("Too few updates were taken to time them. Raise --seconds.")
        rewards = read_curve(self._folder(name).summaries, "reward/reward")
        fps = statistics.linear_regression(list(times.values()), list(times)).slope
        return ({"share_of_baseline": fps / baseline} if baseline else {}) | {
            "fps": fps,
            "frames": points[-1].env_steps,
            "reward": rewards[-1].value if rewards else None,
            "training_seconds": points[-1].wall_time - points[0].wall_time,
            "notes": "; ".join(dict.fromkeys(re.findall(r"has (no effect, because .*)\.", said))),
            "output": said,
        }

    def whole_run(self) -> Figures:
        left = self._deadline - time.monotonic() - SPARE_SECONDS / 2
        figures = self.speed(seconds=max(self._seconds, min(WHOLE_RUN_MEASUREMENTS * self._seconds, left)))
        reward = "no episode ended" if figures["reward"] is None else f"reward {figures['reward']:.1f}"
        return figures | {"notes": f"{figures['frames']:,} frames in {figures['training_seconds']:.0f} s, {reward}"}

    def kill_inference_worker(self) -> Figures:
        folder = self._folder("killed")

        def workers() -> list[str]:
            return re.findall(r"Started the inference worker 0 as process (\d+)", folder.log.read_text())

        def frames() -> int:
            return max((point.env_steps for point in read_curve(folder.summaries, "perf/_fps")), default=0)

        with self._started(*self._training("killed", "--inference=worker", "--max_restarts=1")) as (process, until):
            until(frames)
            os.kill(int(workers()[0]), signal.SIGKILL)
            killed_at = time.monotonic()
            until(lambda: len(workers()) > 1)
            without_it = frames() + self._backlog(folder)
            until(lambda: frames() > without_it)
            waited = time.monotonic() - killed_at
            process.terminate()
            self._finish(process, until, 128 + signal.SIGTERM)
        return {"notes": f"it had learned from new frames after {waited:.1f} s"}

    def resume(self) -> Figures:
        before = self._saved_frames("killed")
        said = self._run(*self._training("killed", f"--train_for_env_steps={before + 1}"))
        if f"at {before:,} frames" not in said or (after := self._saved_frames("killed")) <= before:
            raise RuntimeError(f"{said}\nThe run did not carry on from its {before:,} frames.")
        return {"notes": f"from {before:,} frames to {after:,}"}

    def evaluate(self) -> Figures:
        """The same seed gives the same episodes, unless the two devices choose another action."""
        flags = "--experiment=killed", "--seed=1", "--max_num_episodes=2"
        here = self._run("sf_core", "eval", *flags, f"--device={self._device}", "--num_workers=1")
        on_cpu = self._run("sf_core", "enjoy", *flags, "--no_render", CUDA_VISIBLE_DEVICES="")
        scores = [re.findall(r"^Avg episode reward.*", said, re.MULTILINE)[0] for said in (here, on_cpu)]
        if scores[0] != scores[1]:
            raise RuntimeError(f"Here: {scores[0]}. On the CPU: {scores[1]}.")
        return {"notes": scores[0]}

    def _training(self, name: str, *flags: str) -> list[str]:
        return ["sf_core", "train", f"--experiment={name}", f"--env={ENV}", *USUAL_FLAGS, *self._doom_flags, *flags]

    def _backlog(self, folder: RunFolder) -> int:
        """The most frames that can be learned from after sampling has stopped."""
        flags = folder.read_config()
        batch = flags["batch_size"] * flags["num_batches_per_epoch"]
        rollout = flags["num_workers"] * flags["num_envs_per_worker"] * flags["rollout"]
        return (flags["num_batches_to_accumulate"] + 2) * max(batch, rollout) * flags["env_frameskip"]

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self._scratch / "train_dir" / name)

    def _saved_frames(self, name: str) -> int:
        if not (latest := CheckpointStore(self._folder(name).checkpoints).find("latest")):
            raise RuntimeError("The run whose worker was killed left no checkpoint.")
        return latest.env_steps

    def _printed_figures(self) -> Figures:
        return json.loads(next(line for line in self._output.read_text().splitlines() if line.startswith("{")))

    def _run(self, *command: str, seconds: float = 0, **environment: str) -> str:
        with self._started(*command, seconds=seconds, **environment) as (process, until):
            self._finish(process, until, 0)
        return self._output.read_text()

    def _finish(self, process: subprocess.Popen, until: Callable, status: int) -> None:
        until(lambda: process.poll() is not None)
        if process.returncode != status:
            raise RuntimeError(self._output.read_text() or f"It ended with status {process.returncode}.")

    @contextlib.contextmanager
    def _started(
        self, *command: str, seconds: float = 0, **environment: str
    ) -> Iterator[tuple[subprocess.Popen, Callable]]:
        """Yields `python -m COMMAND`, and a function that waits for a condition for as long as it may run."""
        limit = min(self._deadline, time.monotonic() + seconds + SPARE_SECONDS)

        def until(condition: Callable[[], object]) -> None:
            while True:
                has_ended = process.poll() is not None
                if condition():
                    return
                if has_ended:
                    raise RuntimeError(self._output.read_text())
                if time.monotonic() > limit:
                    raise RuntimeError(f"{self._output.read_text()}\nIt ran out of time.")
                time.sleep(0.1)

        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with self._output.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=self._scratch if command[0] == "sf_core" else ROOT,
                env=os.environ | {"PYTHONPATH": search_path} | environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            yield process, until
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a run's workers then end by themselves
            process.wait()
