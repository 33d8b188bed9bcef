"""What the benchmarks share: running the product, and writing their tables and curves into the pages of results."""

import csv
import functools
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sf_core.processes.machine import Cpus
from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import Point, read_curve

ROOT = Path(__file__).resolve().parents[1]
NOT_RUN = "not run"
PICTURES = ROOT / "docs"
PAGES = (
    *(ROOT / "docs" / f"{name}.md" for name in ("performance", "experiments", "defaults", "algorithms", "simulators")),
    ROOT / "benchmarks" / "README.md",
)


def run_command(command: str, run_dir: Path, *flags: str) -> None:
    place = [f"--train_dir={run_dir.parent}", f"--experiment={run_dir.name}"]
    subprocess.run([sys.executable, "-m", "sf_core", command, *place, *flags], check=True, stdout=subprocess.DEVNULL)


def train_afresh(run_dir: Path, env: str, steps: int, seed: int, *flags: str) -> float:
    """Train a new run, and return the seconds from launch to exit."""
    began, budget = time.monotonic(), f"--train_for_env_steps={steps}"
    run_command("train", run_dir, f"--env={env}", budget, f"--seed={seed}", *flags, "--restart_behavior=overwrite")
    return time.monotonic() - began


def script_result(python: str, script: str, *arguments: object) -> dict[str, float]:
    """Run a script of this folder with a tool's own Python, and return the JSON on its last line."""
    output = subprocess.check_output([python, ROOT / "benchmarks" / "peers" / script, *map(str, arguments)], text=True)
    return json.loads(output.splitlines()[-1])


def remembered(path: Path, measure: Callable[[], dict[str, float]]) -> None:
    """Measure and keep the result as JSON, unless it is there already."""
    if not path.exists():
        print(path, result := measure(), flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))


def kept_results(folder: Path) -> list[dict[str, float]]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def evaluate(run_dir: Path, episodes: int) -> list[float]:
    """The rewards of the latest checkpoint, with sampled actions."""
    run_command(
        "eval",
        run_dir,
        f"--max_num_episodes={episodes}",
        "--seed=0",
        "--eval_deterministic=False",
        "--csv_folder_name=.",
    )
    with (run_dir / "eval_p0.csv").open() as file:
        return [float(row["reward"]) for row in csv.DictReader(file)]


def reward_curve(run_dir: Path) -> list[Point]:
    return read_curve(RunFolder(run_dir).summaries, "reward/reward")


@functools.cache
def has_native_bfloat16() -> bool:
    """Asked elsewhere: if this process held PyTorch's pages too, our runs would seem to use less memory."""
    question = "from sf_core.models.devices import cpu_has_native_bfloat16 as answer; print(answer())"
    return subprocess.check_output([sys.executable, "-c", question], text=True).strip() == "True"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    kind = "with" if has_native_bfloat16() else "without"
    return f"{(cpus := Cpus.detect().usable)} CPU{'s' * (cpus > 1)} of an {name} {kind} native bfloat16"


def with_standard_error(values: Sequence[float], digits: int) -> str:
    return f"{fmean(values):,.{digits}f} ± {stdev(values) / len(values) ** 0.5:,.{digits}f}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "-|" * len(header), *lines[1:]])


def draw_curves(file_name: str, panels: Mapping[str, Mapping[str, Sequence[Point]]], x: str = "Frames") -> str:
    """A panel for each title, with a curve for each label, against Frames or Seconds. Returns its Markdown."""
    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(7, 0.6 + 2.4 * rows), dpi=110, layout="constrained")
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, curve in curves.items():
            along = [point.env_steps if x == "Frames" else point.wall_time for point in curve]
            axes.plot(along, [point.value for point in curve], label=label)
        axes.set(title=title, xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=math.ceil(len(curves) / 5))
    figure.supxlabel(x, size="medium")
    figure.supylabel("Mean reward in training", size="medium")
    figure.savefig(PICTURES / file_name)
    return f"![Training reward against {x.lower()}]({file_name})"


def find_section(name: str) -> tuple[Path, re.Match[str]]:
    """Find the page that has `<!-- name -->`, and what stands between that and `<!-- end -->`."""
    between = re.compile(rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in PAGES:
        if found := between.search(page.read_text()):
            return page, found
    raise LookupError(f"Add <!-- {name} --> and <!-- end --> to {' or '.join(map(str, PAGES))}.")


def write_section(name: str, *paragraphs: str) -> None:
    """Replace a section's text. A picture is named by its file in `PICTURES`, and linked relative to the page."""
    text = "\n\n".join(paragraphs)
    print(f"\n{text}")  # first, so that a missing comment does not lose a long benchmark's results
    page, found = find_section(name)
    text = re.sub(r"(!\[.*?\]\()([^)]+)", lambda link: link[1] + os.path.relpath(PICTURES / link[2], page.parent), text)
    page.write_text(f"{found.string[: found.start()]}\n{text}\n\n{found.string[found.end() :]}")


def update_table(name: str, header: Sequence[str], rows: Sequence[Sequence[object]], *caption: str) -> None:
    """Write the table of a benchmark that is run in parts. A cell that is `NOT_RUN` keeps the section's earlier text.

    New results under another `caption`, such as that of another machine, are not mixed with the earlier ones.
    """
    section = find_section(name)[1][0]
    lines = (line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| "))
    earlier = {cells[0]: cells for cells in lines if len(cells) == len(header)}
    pairs = (zip(row, earlier.get(str(row[0]), row), strict=True) for row in rows)
    merged = table(header, [[old if new == NOT_RUN else new for new, old in pair] for pair in pairs])
    if merged not in section:
        write_section(name, merged if all(line in section for line in caption) else table(header, rows), *caption)
