"""Prove that sample-forge works on this machine's GPU, and find out which of its GPU options are faster.

    python -m benchmarks.gpu

It needs no network and no extra, and ends within nine minutes. Any other flag is passed on to each training run.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.runs import Figures, Runs
from benchmarks.reporting import describe_machine, table
from sf_core import UsageError
from sf_core.config.flags import build_section
from sf_core.config.sections import LayoutConfig
from sf_core.models.devices import choose_device, choose_precision

MOST_SECONDS = 510  # for all the rows
GRAPHS = ["--cuda_graphs", "--cuda_graph_updates"]
BFLOAT16 = "--precision=bfloat16"
HEADER = ["Row", "Result", "Frames/s", "Of bare simulation", "Notes"]


class Skipped(Exception):
    """The machine lacks what a row is about."""


def plan(runs: Runs, device: torch.device) -> Iterator[tuple[str, Callable[[], Figures]]]:
    def in_bfloat16(row: Callable[[], Figures]) -> Figures:
        try:
            choose_precision("bfloat16", device, has_images=True)
        except UsageError:
            raise Skipped("this device has no native bfloat16") from None
        return row()

    def on_another_gpu() -> Figures:
        if (count := torch.cuda.device_count()) < 2 or device.type == "cpu":
            raise Skipped("there is no second GPU")
        return runs.speed(f"--inference_gpus={(device.index + 1) % count}")

    for core in ("gru", "lstm"):
        yield f"Outputs and gradients, {core.upper()}", partial(runs.compare, "gradients", f"--rnn_type={core}")
    yield "Outputs and gradients, bfloat16", partial(in_bfloat16, partial(runs.compare, "gradients", BFLOAT16))
    yield "Weights after graphed updates", partial(runs.compare, "updates", "--cuda_graph_updates")
    yield "Bare simulation", runs.simulate
    yield "Default flags", runs.speed
    yield "Kill an inference worker", runs.kill_inference_worker
    yield "Resume", runs.resume
    yield "Play on the CPU", runs.play_on_cpu
    for flags in (["--fused_rnn=False"], ["--overlap_copies"], GRAPHS[:1], GRAPHS[1:], [*GRAPHS, "--overlap_copies"]):
        yield " ".join(flags), partial(runs.speed, *flags)
    yield BFLOAT16, partial(in_bfloat16, partial(runs.speed, BFLOAT16))
    yield "--inference_gpus", on_another_gpu
    yield "The default run, as far as time allows", runs.whole_run


def attempt(row: Callable[[], Figures]) -> Figures:
    began = time.monotonic()
    try:
        figures = {"result": "passed"} | row()
    except Skipped as reason:
        figures = {"result": "skipped", "notes": str(reason)}
    except Exception as error:  # whatever it is, the other rows still run
        last_line = str(error).strip().rpartition("\n")[2]
        figures = {"result": "FAILED", "notes": last_line[:150] or repr(error), "error": str(error)}
    return figures | {"seconds": round(time.monotonic() - began, 1)}


def cells(row: Figures) -> list[str]:
    speed = f"{row['fps']:,.0f}" if "fps" in row else ""
    share = f"{row['share_of_simulation']:.0%}" if "share_of_simulation" in row else ""
    return [row["name"], row["result"], speed, share, row.get("notes", "").replace("|", "/")]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", None, __doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try the benchmark itself")
    parser.add_argument("--seconds", type=float, default=12, help="that each speed is measured for")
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
        runs = Runs(Path(scratch), [f"--device={wanted.device}", *flags], wanted.seconds, deadline)
        for title, row in plan(runs, device):
            rows.append(figures := {"name": title} | attempt(row))
            print(f"{title}: {figures['result']} in {figures['seconds']} s", file=sys.stderr, flush=True)
            if "fps" in figures and runs.simulation_fps:
                figures["share_of_simulation"] = figures["fps"] / runs.simulation_fps
            wanted.output.write_text(json.dumps({"machine": machine, "flags": runs.flags, "rows": rows}, indent=1))
    print(f"On {machine}:\n\n{table(HEADER, list(map(cells, rows)))}\n\nSaved {wanted.output}")
    return int(any(row["result"] == "FAILED" for row in rows))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the run under way is ended too
    sys.exit(main(sys.argv[1:]))
