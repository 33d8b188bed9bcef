"""Time sample-forge and its peers on the same work, in turn, and write the results up.

    python -m benchmarks speed

The peers are installed on first use. Keep the machine otherwise idle. On two cores it takes about 45 minutes, or under
15 minutes with --quick. The pages are rewritten only when every row has a full result, and otherwise it prints them.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.contenders import python_of, run
from benchmarks.peers.workloads import LAUNCH_TO_EXIT, OURS, Flags, Workload, workloads
from benchmarks.reporting import ROOT, has_native_bfloat16, write_section
from benchmarks.speed.tables import Runs, describe_details, describe_speeds, draw_ratios
from sf_core.processes.machine import Cpus


def time_once(tool: str, work: Workload, layout: Flags, device: str) -> dict:
    flags = work.flags | layout | {"train_for_env_steps": work.frames[tool], "device": device}
    with tempfile.TemporaryDirectory() as scratch:
        done = run(tool, flags | (work.own_flags if tool == OURS else work.peer_flags), Path(scratch), work.peer_script)
        speed = work.frames[tool] / done.seconds if work.unit == LAUNCH_TO_EXIT else done.speed()
        memory = sum(done.peak_memory.values()) / 2**30
        result = {"speed": speed, "start": done.seconds_to_first_update(), "seconds": done.seconds, "memory": memory}
        profile = {"shares": done.time_shares(), "sizes": done.memory_by_role()} if tool == OURS else {}
        if tool == OURS:
            require_same_work(work, json.loads((done.run_dir / "config.json").read_text()))
    print(f"{work.title}, {tool} {layout}: {', '.join(f'{k} {v:,.2f}' for k, v in result.items())}", flush=True)
    return result | profile | {"layout": layout}


def require_same_work(work: Workload, config: dict) -> None:
    for name, value in json.loads(json.dumps(work.peer_flags)).items():
        if config[name] != value:
            sys.exit(f"{work.title}: our default {name} is {config[name]}, not the peers' {value}. Edit workloads.py.")


def measure_limit(work: Workload) -> dict:
    flags = json.dumps(work.flags | work.own_flags | work.layouts[OURS][0] | {"restart_behavior": "restart"})
    command = [sys.executable, str(Path(__file__).with_name("limits.py")), flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def add_round(runs: Runs, work: Workload, device: str, quick: bool) -> None:
    """In the first round a tool tries each of its layouts, and then it keeps the best."""
    for tool, layouts in work.layouts.items():
        layouts = [runs[tool][0]["layout"]] if runs[tool] else layouts[:1] if quick else layouts
        tried = [time_once(tool, work, layout, device) for layout in layouts]
        runs[tool].append(max(tried, key=lambda result: result["speed"]) | {"tried": tried})
    if device == "cpu" and not quick and work.unit != LAUNCH_TO_EXIT:
        runs["limit"].append(measure_limit(work))


def main() -> None:
    cpus = Cpus.detect().usable
    works = workloads(cpus, has_native_bfloat16())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--rounds", type=int, default=3, help="runs of each tool's best layout")
    length.add_argument("--quick", action="store_true", help="one run of each tool's first layout, which is not kept")
    parser.add_argument("--only", nargs="*", choices=works, help="time these rows, and keep the others' results")
    arguments = parser.parse_args()
    device, quick = arguments.device, arguments.quick

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the run under way is ended too
    file = ROOT / "train_dir" / f"speed_{device}{'_quick' * quick}.json"
    results = json.loads(file.read_text()) if arguments.only is not None and file.exists() and not quick else {}
    chosen = list(works) if arguments.only is None else arguments.only
    chosen += [peers for name in chosen if (peers := works[name].peers_of) and peers not in (*chosen, *results)]
    for name in chosen:
        results[name] = {each: [] for each in (*works[name].layouts, "limit")}
        for tool in works[name].layouts:
            python_of(tool, device)
    file.parent.mkdir(exist_ok=True)
    for _ in range(1 if quick else arguments.rounds):
        for name in chosen:
            add_round(results[name], works[name], device, quick)
        file.write_text(json.dumps(results, indent=1))

    rows = {name: (work, results[name]) for name, work in works.items() if name in results}
    speeds, details = describe_speeds(rows, device), describe_details(rows, cpus)
    if quick or len(rows) < len(works):
        print("", *speeds, *details, sep="\n\n")
    else:
        write_section(f"speed_{device}", *speeds, draw_ratios(f"speed_{device}.png", rows))
        write_section(f"speed_{device}_details", *details)


if __name__ == "__main__":
    main()
