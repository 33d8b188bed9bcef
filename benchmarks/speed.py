"""Time sample-forge, Sample Factory and Stable-Baselines3 on the same work, in turn, and write the results up.

    python benchmarks/speed.py

The peers are installed on first use. It takes about 35 minutes on two cores. Keep the machine otherwise idle.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from contenders import python_of, run
from matplotlib.figure import Figure
from reporting import PICTURES, ROOT, describe_machine, has_native_bfloat16, table, write_section
from workloads import BASELINES, OURS, SAMPLE_FACTORY, Flags, Workload, workloads

from sf_core.processes.cpus import Cpus

TOOLS = (OURS, SAMPLE_FACTORY, BASELINES)
LEAST_SHOWN = 5  # percent of a process's time

Runs = dict[str, list[dict]]  # by tool, and under "limit"


def time_once(tool: str, work: Workload, layout: Flags, device: str) -> dict:
    flags = work.flags | layout | {"train_for_env_steps": work.frames[tool], "device": device}
    with tempfile.TemporaryDirectory() as scratch:
        done = run(tool, flags | (work.own_flags if tool == OURS else {}), Path(scratch), work.peer_script)
        memory = sum(done.peak_memory.values()) / 2**30
        result = {"speed": done.speed(), "start": done.seconds_to_first_update(), "memory": memory}
        profile = {"shares": done.time_shares(), "sizes": done.memory_by_role()} if tool == OURS else {}
    print(f"{work.title}, {tool} {layout}: {', '.join(f'{k} {v:,.2f}' for k, v in result.items())}", flush=True)
    return result | profile | {"layout": layout}


def measure_limit(work: Workload) -> dict:
    flags = json.dumps(work.flags | work.own_flags | work.layouts[OURS][0] | {"restart_behavior": "restart"})
    command = [sys.executable, str(Path(__file__).with_name("limits.py")), flags]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def add_round(runs: Runs, work: Workload, device: str) -> None:
    """In the first round a tool tries each of its layouts, and then it keeps the best."""
    for tool, layouts in work.layouts.items():
        layouts = [runs[tool][0]["layout"]] if runs[tool] else layouts
        tried = [time_once(tool, work, layout, device) for layout in layouts]
        runs[tool].append(max(tried, key=lambda result: result["speed"]) | {"tried": tried})
    if device == "cpu":
        runs["limit"].append(measure_limit(work))


def middle(runs: Iterable[dict], figure: str) -> float:
    return median(each[figure] for each in runs)


def middle_run(runs: list[dict], figure: str) -> dict:
    return sorted(runs, key=lambda each: each[figure])[len(runs) // 2]


def write_up(results: dict[str, Runs], works: dict[str, Workload], cpus: int, device: str) -> None:
    speeds, costs, profiles, overheads, ratios = [], [], [], [], {}
    for name, work in works.items():
        if name not in results or (work.peers_of or name) not in results:
            continue
        runs = results[work.peers_of or name] | results[name]
        medians = {tool: middle(runs[tool], "speed") for tool in TOOLS}
        spans = [sorted(each["speed"] for each in runs[tool]) for tool in TOOLS]
        ratios[work.title] = {tool: speed / max(map(medians.get, TOOLS[1:])) for tool, speed in medians.items()}
        ratio = ratios[work.title][OURS]
        cells = [f"{median(span):,.0f} ({span[0]:,.0f} to {span[-1]:,.0f})" for span in spans]
        speeds.append([f"{work.title}, {work.unit}", *cells, f"**{ratio:.2f}**"])
        memory = " / ".join(f"{middle(runs[tool], 'memory'):.2f}" for tool in TOOLS if tool in results[name])
        costs.append([work.title, memory, *describe_limit(runs["limit"], medians[OURS], cpus)])
        profiles.append([work.title, *describe_shares(middle_run(runs[OURS], "speed"))])
        if "doom" in (name, work.peers_of):
            overheads += describe_overheads(work.title, runs)

    write_section(
        f"speed_{device}",
        f"On {describe_machine()}{', and a GPU' * (device == 'gpu')}. Medians, with the lowest and highest run:",
        table(["Work", *TOOLS, "Times the faster peer"], speeds),
        draw_ratios(f"speed_{device}.png", ratios),
    )
    parts = [
        table(
            ["Work", f"Peak memory, GiB: {' / '.join(TOOLS)}", "Limit", "Of it, simulation", "Our share of it"], costs
        ),
        table(["Work", "A rollout worker's time", "The learner's time"], profiles),
    ]
    if overheads:
        sizes = Counter(middle_run(results["doom"][OURS], "memory")["sizes"]).most_common()
        parts.append(table(["Work", "Cost", *TOOLS[:2], "Share"], overheads))
        parts.append(f"Our memory on Doom, in MiB by role: {', '.join(f'{k} {v / 2**20:.0f}' for k, v in sizes)}.")
    write_section(f"speed_{device}_details", *parts)


def describe_shares(run: dict) -> Iterator[str]:
    for role in ("rollout worker", "learner"):
        shares = Counter(run["shares"][role]).most_common()
        yield ", ".join(f"{share:.0f}% {activity}" for activity, share in shares if share >= LEAST_SHOWN)


def describe_limit(runs: list[dict], speed: float, cpus: int) -> list[str]:
    if not runs:
        return ["", "", ""]
    simulation, arithmetic = middle(runs, "simulation"), middle(runs, "arithmetic")
    limit = cpus / (simulation + arithmetic)
    return [f"{limit:,.0f}", f"{simulation / (simulation + arithmetic):.0%}", f"{speed / limit:.0%}"]


def describe_overheads(work: str, runs: Runs) -> Iterator[list[str]]:
    for title, figure in (("Launch to first update, s", "start"), ("Peak memory, GiB", "memory")):
        ours, theirs = (middle(runs[tool], figure) for tool in TOOLS[:2])
        # The peer's fastest layout need not be the one that starts soonest, or takes least memory.
        others = [
            each for each in runs[SAMPLE_FACTORY][0]["tried"] if each["layout"] != runs[SAMPLE_FACTORY][0]["layout"]
        ]
        theirs = min([theirs, *(each[figure] for each in others)])
        yield [work, title, f"{ours:.2f}", f"{theirs:.2f}", f"**{ours / theirs:.0%}**"]


def draw_ratios(file_name: str, ratios: dict[str, dict[str, float]]) -> str:
    figure = Figure(figsize=(7, 0.9 + 0.6 * len(ratios)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, tool in enumerate(TOOLS):
        places = [row + 0.27 * (index - 1) for row in range(len(ratios))]
        bars = axes.barh(places, [each[tool] for each in ratios.values()], 0.27, label=tool)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set(yticks=range(len(ratios)), yticklabels=list(ratios), xlabel="Speed, as a multiple of the faster peer's")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(loc="upper right")
    figure.savefig(PICTURES / file_name)
    return f"![Each tool's speed on each workload]({file_name})"


def main() -> None:
    cpus = Cpus.detect().usable
    works = workloads(cpus, has_native_bfloat16())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each tool's best layout")
    parser.add_argument("--only", nargs="*", choices=works, help="time these again, and keep the others' results")
    arguments = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the run under way is ended too
    for tool in TOOLS:
        python_of(tool, arguments.device)
    file = ROOT / "train_dir" / f"speed_{arguments.device}.json"
    results = json.loads(file.read_text()) if arguments.only is not None and file.exists() else {}
    chosen = list(works) if arguments.only is None else arguments.only
    results |= {name: {each: [] for each in (*works[name].layouts, "limit")} for name in chosen}
    file.parent.mkdir(exist_ok=True)
    for _ in range(arguments.rounds):
        for name in chosen:
            add_round(results[name], works[name], arguments.device)
        file.write_text(json.dumps(results, indent=1))
    write_up(results, works, cpus, arguments.device)


if __name__ == "__main__":
    main()
