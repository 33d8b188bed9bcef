"""Time every public function and command at two sizes, beside a baseline, and write the table into the manual.

The first call has its memory measured and warms the caches. The next ones are timed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

import psutil

from benchmarks.features.cases import CASES, Call, Seconds
from benchmarks.peers.contenders import python_of
from benchmarks.peers.workloads import BASELINES
from benchmarks.reporting import ROOT, describe_machine, table, write_section

HEADER = ("Work, small / large", "Time", "Baseline", "Times as fast", "Growth in time", "Peak memory, MiB")
REPEATS = 4
SHORT_SECONDS = 1.0
MEMORY_SECONDS = 0.1
MEMORY_SHARE = 0.03  # Reading the memory takes at most this share of a CPU.


def seconds_of(call: Call) -> float:
    began = time.perf_counter()
    result = call()
    return result if isinstance(result, Seconds) else time.perf_counter() - began


def best_of_a_few(call: Call) -> float:
    """Time a call, and a short one again, since other work on the machine only ever adds to its time."""
    began = time.monotonic()
    times = [seconds_of(call)]
    while len(times) < REPEATS and time.monotonic() - began < SHORT_SECONDS:
        times.append(seconds_of(call))
    return min(times)


def memory_in_use() -> int:
    """The proportional set size of this process and all that it has started."""
    total = 0
    for process in (this := psutil.Process(), *this.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def watching_memory() -> Iterator[list[int]]:
    sizes = []
    done = threading.Event()

    def watch() -> None:
        pause = MEMORY_SECONDS
        while not done.wait(pause):
            began = time.thread_time()
            sizes.append(memory_in_use())
            pause = max(MEMORY_SECONDS, (time.thread_time() - began) / MEMORY_SHARE)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    yield sizes
    done.set()
    thread.join()
    sizes.append(memory_in_use())


def measure(name: str) -> list[dict[str, float]]:
    """Measure a case at each of its sizes. The baseline is warmed up at the small one."""
    case = CASES[name]
    results = []
    for size in case.sizes:
        ours, baseline = case.prepare(size)
        with watching_memory() as sizes:
            seconds = seconds_of(ours)
        seconds = seconds if results and case.is_long else best_of_a_few(ours)
        if not results and case.baseline != BASELINES:
            baseline()
        results.append({"seconds": seconds, "baseline": best_of_a_few(baseline), "bytes": max(sizes)})
    return results


def as_text(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def row_of(name: str, folder: str) -> list[str]:
    command = [sys.executable, "-m", "benchmarks.features", f"--measure={name}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path[1:], str(ROOT)])}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The case {name} failed:\n{done.stderr}")
    both = small, large = json.loads(done.stdout.splitlines()[-1])
    case = CASES[name]
    return [
        case.work.format(" / ".join(f"{size:,}" for size in case.sizes)),
        " / ".join(as_text(each["seconds"]) for each in both),
        case.baseline,
        " / ".join(f"{each['baseline'] / each['seconds']:.2f}" for each in both),
        f"{large['seconds'] / small['seconds']:.1f}",
        " / ".join(f"{each['bytes'] / 2**20:,.0f}" for each in both),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=f"Only print: {' '.join(CASES)}")
    parser.add_argument("--measure", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    python_of(BASELINES)
    began = time.monotonic()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only or CASES:
            rows.append(row_of(name, folder))
            print(f"{time.monotonic() - began:4.0f} s:", " | ".join(rows[-1]), flush=True)
    if not arguments.only:
        minutes = (time.monotonic() - began) / 60
        write_section("features", table(HEADER, rows), f"On {describe_machine()}, in {minutes:.1f} minutes.")


if __name__ == "__main__":
    main()
