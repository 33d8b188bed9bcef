"""The tables and the picture of `against_peers.py`'s results."""

from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median

from matplotlib.figure import Figure

from benchmarks.peers.workloads import LAUNCH_TO_EXIT, OURS, SAMPLE_FACTORY, Workload
from benchmarks.reporting import PICTURES, describe_machine, table

LEAST_SHOWN = 5  # percent of a process's time

Runs = dict[str, list[dict]]  # by tool, and under "limit"
Rows = dict[str, tuple[Workload, Runs]]


def middle(runs: Iterable[dict], figure: str) -> float:
    return median(each[figure] for each in runs)


def middle_run(runs: list[dict], figure: str) -> dict:
    return sorted(runs, key=lambda each: each[figure])[len(runs) // 2]


def peers_of(name: str, rows: Rows) -> Runs:
    """The runs of a row's peers, the fastest peer first."""
    work, runs = rows[rows[name][0].peers_of or name]
    peers = sorted((tool for tool in work.layouts if tool != OURS), key=lambda tool: -middle(runs[tool], "speed"))
    return {tool: runs[tool] for tool in peers}


def ratio_of(name: str, rows: Rows) -> tuple[str, float]:
    """The fastest peer, and our speed as a multiple of its."""
    peer, runs = next(iter(peers_of(name, rows).items()))
    return peer, middle(rows[name][1][OURS], "speed") / middle(runs, "speed")


def describe_speeds(rows: Rows, device: str) -> list[str]:
    def span(work: Workload, runs: list[dict]) -> str:
        figure, form = ("seconds", ".1f") if work.unit == LAUNCH_TO_EXIT else ("speed", ",.0f")
        values = sorted(each[figure] for each in runs)
        return f"{median(values):{form}}" + f" ({values[0]:{form}} to {values[-1]:{form}})" * (len(values) > 1)

    lines = []
    for name, (work, runs) in rows.items():
        peers = "<br>".join(f"{tool} {span(work, own)}" for tool, own in peers_of(name, rows).items())
        lines.append(
            [f"{work.title}, {work.unit}", span(work, runs[OURS]), peers, f"**{ratio_of(name, rows)[1]:.2f}**"]
        )
    is_repeated = any(len(runs[OURS]) > 1 for _, runs in rows.values())
    method = "Medians, with the lowest and highest run" if is_repeated else "One run of each"
    return [
        f"On {describe_machine()}{', and a GPU' * (device == 'gpu')}. {method}:",
        table(["Work", OURS, "Peers, the fastest first", "Times as fast as the fastest peer"], lines),
    ]


def describe_details(rows: Rows, cpus: int) -> list[str]:
    costs, profiles, overheads = [], [], []
    for name, (work, runs) in rows.items():
        if work.unit == LAUNCH_TO_EXIT:
            continue
        memory = ", ".join(f"{tool} {middle(runs[tool], 'memory'):.2f}" for tool in work.layouts)
        costs.append([work.title, memory, *describe_limit(runs["limit"], middle(runs[OURS], "speed"), cpus)])
        profiles.append([work.title, *describe_shares(middle_run(runs[OURS], "speed"))])
        if "doom" in (name, work.peers_of):
            overheads += describe_overheads(work.title, runs | peers_of(name, rows))
    parts = [
        table(["Work", "Peak memory, GiB", "Limit", "Of it, simulation", "Our share of it"], costs),
        table(["Work", "A rollout worker's time", "The learner's time"], profiles),
    ]
    if overheads:
        sizes = Counter(middle_run(rows["doom"][1][OURS], "memory")["sizes"]).most_common()
        parts.append(table(["Work", "Cost", OURS, SAMPLE_FACTORY, "Share"], overheads))
        parts.append(f"Our memory on Doom, in MiB by role: {', '.join(f'{k} {v / 2**20:.0f}' for k, v in sizes)}.")
    return parts if costs else []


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
        ours, theirs = (middle(runs[tool], figure) for tool in (OURS, SAMPLE_FACTORY))
        # The peer's fastest layout need not be the one that starts soonest, or takes least memory.
        first = runs[SAMPLE_FACTORY][0]
        theirs = min([theirs, *(each[figure] for each in first["tried"] if each["layout"] != first["layout"])])
        yield [work, title, f"{ours:.2f}", f"{theirs:.2f}", f"**{ours / theirs:.0%}**"]


def draw_ratios(file_name: str, rows: Rows) -> str:
    peers, ratios = zip(*(ratio_of(name, rows) for name in rows), strict=True)
    figure = Figure(figsize=(8, 0.9 + 0.35 * len(rows)), dpi=110, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([work.title for work, _ in rows.values()], ratios)
    axes.bar_label(bars, [f"{ratio:.1f} x {peer}" for peer, ratio in zip(peers, ratios, strict=True)], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Our speed, as a multiple of the fastest peer's", xlim=(0, 1.6 * max(ratios)))
    axes.invert_yaxis()
    figure.savefig(PICTURES / file_name)
    return f"![Our speed on each workload, against the fastest peer's]({file_name})"
