"""Prove that sample-forge works on this machine's GPU, and find out which of its GPU options are faster.

    python -m benchmarks.gpu

It needs no network and no extra, and ends within ten minutes. Any other flag is passed on to each run of Doom.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.runs import Figures, Runs
from benchmarks.reporting import describe_machine, table
from sf_core import UsageError
from sf_core.config.flags import build_section
from sf_core.config.sections import LayoutConfig
from sf_core.models.devices import choose_device, cpu_has_native_bfloat16, uses_tf32

MOST_SECONDS = 570  # for all the rows
GRAPHS = ["--cuda_graphs", "--cuda_graph_updates"]
BFLOAT16 = "--precision=bfloat16"
HEADER = ["Row", "Result", "Frames/s", "Of its baseline", "Notes"]


def plan(runs: Runs, device: torch.device) -> Iterator[tuple[str, Callable[[], Figures]]]:
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    has_tf32 = uses_tf32("auto", device)
    no_tf32 = "" if has_tf32 else "this device has no TF32"
    has_bfloat16 = has_tf32 if gpus else cpu_has_native_bfloat16()  # GPUs gained both at once.
    no_bfloat16 = "" if has_bfloat16 else "this device has no native bfloat16"
    no_peer = "" if find_spec("rsl_rl") else "rsl-rl-lib is not installed"
    no_second_gpu = "" if gpus > 1 else "there is no second GPU"

    def unless(lack: str, row: Callable[..., Figures], *arguments: str) -> Callable[[], Figures]:
        return (lambda: {"result": "skipped", "notes": lack}) if lack else partial(row, *arguments)

    for core in ("GRU", "LSTM", "attention"):
        yield f"Outputs and gradients, {core}", partial(runs.compare, "gradients", f"--rnn_type={core.lower()}")
    yield "Outputs and gradients, TF32", unless(no_tf32, runs.compare, "gradients", "--precision=auto")
    yield "Outputs and gradients, bfloat16", unless(no_bfloat16, runs.compare, "gradients", BFLOAT16)
    yield "Outputs of graphed acting", partial(runs.compare, "actions", "--cuda_graphs")
    yield "Weights after graphed updates", partial(runs.compare, "updates", "--cuda_graph_updates")
    yield "Weights after cloning", partial(runs.compare, "cloning")
    yield "A simulator's rollout, then PPO with novelty", partial(runs.compare, "simulator")
    yield "A simulator's graphed rollout, then SAC", partial(runs.compare, "sac", *GRAPHS)
    yield "Weights after exchanges between ranks", partial(runs.compare, "ranks", ranks=2 if gpus > 1 else 1)

    yield "Doom: bare simulation", runs.simulate
    yield "Doom: default flags", runs.speed
    yield "Kill an inference worker", runs.kill_inference_worker
    yield "Resume", runs.resume
    yield "Evaluate here and on the CPU", runs.evaluate
    yield "Drones: rsl_rl", unless(no_peer, runs.rsl_rl)
    yield "Drones: the same work", runs.drones
    yield "Drones: the same, with both graphs", partial(runs.drones, *GRAPHS)
    for flags in (["--fused_rnn=False"], ["--overlap_copies"], GRAPHS[:1], GRAPHS[1:], [*GRAPHS, "--overlap_copies"]):
        yield f"Doom: {' '.join(flags)}", partial(runs.speed, *flags)
    yield f"Doom: {BFLOAT16}", unless(no_bfloat16, runs.speed, BFLOAT16)
    other = f"--inference_gpus={((device.index or 0) + 1) % max(gpus, 1)}"
    yield "Doom: --inference_gpus", unless(no_second_gpu, runs.speed, other)
    yield "Doom: the default run, as far as time allows", runs.whole_run


def attempt(row: Callable[[], Figures]) -> Figures:
    began = time.monotonic()
    try:
        figures = {"result": "passed"} | row()
    except Exception as error:  # whatever it is, the other rows still run
        last_line = str(error).strip().rpartition("\n")[2]
        figures = {"result": "FAILED", "notes": last_line[:150] or repr(error), "error": str(error)}
    return figures | {"seconds": round(time.monotonic() - began, 1)}


def cells(row: Figures) -> list[str]:
    speed = f"{row['fps']:,.0f}" if "fps" in row else ""
    share = f"{row['share_of_baseline']:.0%}" if "share_of_baseline" in row else ""
    return [row["name"], row["result"], speed, share, row.get("notes", "").replace("|", "/")]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", None, __doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try the benchmark itself")
    parser.add_argument("--seconds", type=float, default=10, help="that each speed is measured for")
    parser.add_argument("--copies", type=int, default=4096, help="of the simulated drone")
    parser.add_argument("--output", type=Path, default=Path("train_dir/gpu_benchmark.json"), help="JSON file to write")
    wanted, flags = parser.parse_known_args(arguments)
    deadline = time.monotonic() + MOST_SECONDS
    try:
        device = choose_device(build_section(LayoutConfig, {"device": wanted.device}).device)
        wanted.output.parent.mkdir(parents=True, exist_ok=True)
    except (UsageError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    machine, rows = f"{describe_machine()}, with {name} and PyTorch {torch.__version__}", []
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch), str(device), flags, wanted.copies, wanted.seconds, deadline)
        for title, row in plan(runs, device):
            rows.append(figures := {"name": title} | attempt(row))
            print(f"{title}: {figures['result']} in {figures['seconds']} s", file=sys.stderr, flush=True)
            wanted.output.write_text(json.dumps({"machine": machine, "flags": flags, "rows": rows}, indent=1))
    print(f"On {machine}:\n\n{table(HEADER, list(map(cells, rows)))}\n\nSaved {wanted.output}")
    return int(any(row["result"] == "FAILED" for row in rows))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the run under way is ended too
    sys.exit(main(sys.argv[1:]))
