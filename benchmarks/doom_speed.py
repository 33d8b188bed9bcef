"""Time Sample Factory and sample-forge on the same Doom model and work per frame, one after the other.

    python benchmarks/doom_speed.py

Sample Factory is installed into a virtual environment of its own on first use. Keep the machine otherwise idle.
"""

import argparse
import contextlib
import os
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from reporting import ROOT, describe_machine, table, write_section

from sf_core.experiment.summaries import read_curve
from sf_core.runtime.cpus import Cpus

PEER_PACKAGES = ["sample-factory==2.1.1", "vizdoom", "imageio", "pygame-ce"]
ENVS = 32
WARM_UP_FRAMES = 12_288  # three updates
SAME_WORK = {
    "env": "doom_health_gathering_supreme",
    "device": "cpu",
    "env_frameskip": 4,
    "res_w": 128,
    "res_h": 72,
    "encoder_conv_architecture": "convnet_simple",
    "encoder_conv_mlp_layers": 512,
    "nonlinearity": "elu",
    "use_rnn": True,
    "rnn_type": "gru",
    "rnn_size": 512,
    "normalize_input": True,
    "normalize_returns": True,
    "rollout": 32,
    "recurrence": 32,
    "batch_size": 1024,
    "num_batches_per_epoch": 1,
    "num_epochs": 1,
    # The same learning settings too, so that the agents, and so the engines' work, stay alike.
    "learning_rate": 1e-4,
    "lr_schedule": "constant",
    "gae_lambda": 0.95,
    "ppo_clip_ratio": 0.1,
    "experiment_summaries_interval": 1,
}


def peer_python(folder: Path) -> Path:
    python = folder / "bin" / "python"
    installed = (
        python.exists() and not subprocess.run([python, "-I", "-c", "import sample_factory, vizdoom"]).returncode
    )
    if not installed:
        print(f"Installing Sample Factory into {folder}", flush=True)
        runpy.run_path(str(ROOT / "quickstart.py"))["make_environment"](folder, *PEER_PACKAGES, cuda=False)
    return python


def layouts(peer: Path, cpus: int) -> dict[str, tuple[Path, dict[str, object]]]:
    """Sample Factory gets its likeliest layouts and is credited with the best. We get our default one."""
    workers = max(count for count in (1, 2, 4, 8, 16) if count <= cpus)
    contenders: dict[str, tuple[Path, dict[str, object]]] = {}
    for count, extra in ((workers, {}), (max(1, workers // 2), {}), (workers, {"async_rl": False})):
        name = f"Sample Factory, {count} x {ENVS // count} envs{', synchronous' if extra else ''}"
        contenders[name] = (peer, {"num_workers": count, "num_envs_per_worker": ENVS // count, **extra})
    ours = max(1, workers // 2)
    contenders["sample-forge"] = (Path(sys.executable), {"num_workers": ours, "num_envs_per_worker": ENVS // ours})
    return contenders


def frames_per_second(python: Path, flags: dict[str, object]) -> float:
    """The slope of frames learned from against wall time, read from either tool's TensorBoard events alike."""
    # Both tools have a package named sf_examples, so neither is run from the checkout.
    with tempfile.TemporaryDirectory() as scratch:
        command = [str(python), "-I", "-m", "sf_examples.vizdoom.train_vizdoom"]
        if python == Path(sys.executable):
            command[-1] = "sf_examples.train_vizdoom"
        command += [f"--{name}={value}" for name, value in flags.items()]
        log = Path(scratch, "output.txt")
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # engines that the peer left behind
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
        curve = read_curve(Path(scratch, "train_dir/default_experiment/.summary/0"), "perf/_fps")

    first_seen: dict[int, float] = {}
    for point in curve:
        if point.env_steps >= WARM_UP_FRAMES:
            first_seen.setdefault(point.env_steps, point.wall_time)
    return statistics.linear_regression(list(first_seen.values()), list(first_seen)).slope


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=100_000, help="frames in each run")
    parser.add_argument("--rounds", type=int, default=3, help="runs of ours and of the peer's best layout")
    parser.add_argument("--peer_venv", type=Path, default=ROOT / "benchmarks" / ".peers" / "sample-factory")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the run under way is ended too
    cpus = Cpus.detect().usable
    contenders = layouts(peer_python(arguments.peer_venv.absolute()), cpus)
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    print(describe_machine(), flush=True)
    for _ in range(arguments.rounds):
        for name, (python, layout) in contenders.items():
            speeds[name].append(
                frames_per_second(python, SAME_WORK | layout | {"train_for_env_steps": arguments.frames})
            )
            print(f"{name}: {speeds[name][-1]:,.0f} frames/s", flush=True)
        best = max((name for name in contenders if name != "sample-forge"), key=lambda name: speeds[name][0])
        contenders = {name: contenders[name] for name in (best, "sample-forge")}

    theirs, ours = (statistics.median(speeds[name]) for name in contenders)
    rows = [
        [name, ", ".join(f"{run:,.0f}" for run in runs), f"{statistics.median(runs):,.0f}"]
        for name, runs in speeds.items()
    ]
    verdict = f"On {describe_machine()}, sample-forge is **{ours / theirs:.2f} times** as fast as the best layout."
    write_section("doom_speed", table(["Frames/s", "Runs", "Median"], rows), verdict)


if __name__ == "__main__":
    main()
