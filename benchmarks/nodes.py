"""Two nodes, each a network namespace with its own folder and half of the CPUs, train one policy through faults.

It needs root and `ip`. The namespaces reach each other and nothing else.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from reporting import describe_machine, evaluate, table, write_section
from watched_run import WatchedRun, wait_for

from sf_core.processes.machine import Cpus

TIMEOUT, OUTAGE_SECONDS = 15, 30
ADDRESSES = ("192.0.2.1", "192.0.2.2")
NAMES = [f"sample-forge-{os.getpid()}-{node}" for node in (0, 1)]
WORK = {
    "`CartPole-v1`": ("sf_examples.train_gym_env", ["--env=CartPole-v1", "--preset=basic"], 400_000),
    "Doom, `--preset=fast`": (
        "sf_examples.train_vizdoom",
        ["--env=doom_health_gathering_supreme", "--preset=fast"],
        1_200_000,
    ),
}


def ip(node: int, *arguments: str) -> None:
    subprocess.run(["ip", "-netns", NAMES[node], *arguments], check=True)


@contextlib.contextmanager
def linked_namespaces() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in NAMES:
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip(0, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", NAMES[1])
        for node, address in enumerate(ADDRESSES):
            ip(node, "address", "add", f"{address}/24", "dev", "wire")
            ip(node, "link", "set", "wire", "up")
            ip(node, "link", "set", "lo", "up")
        yield


def start_node(node: int, folder: Path, module: str, flags: list[str]) -> WatchedRun:
    cpus = ",".join(map(str, Cpus.detect().part(node, 2).allowed))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint={ADDRESSES[0]}", f"--rdzv-conf=is_host={node == 0}"]
    torchrun += [f"--local-addr={ADDRESSES[node]}", "-m", module]
    own_store = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]  # or torchrun cannot take a node back
    (home := folder / f"node {node}").mkdir(exist_ok=True)
    return WatchedRun(home, flags, ["ip", "netns", "exec", NAMES[node], "taskset", "-c", cpus, *own_store, *torchrun])


def seconds_until(condition: Callable[[], object], nodes: list[WatchedRun]) -> float:
    began = time.monotonic()
    if not wait_for(condition, 600):
        sys.exit("\n\n".join(["It did not go on.", *(node.output[-4000:] for node in nodes)]))
    return time.monotonic() - began


def train(folder: Path, module: str, flags: list[str], frames: int) -> list[str]:
    flags = [*flags, "--seed=1", f"--train_for_env_steps={frames}", f"--rank_timeout_sec={TIMEOUT}"]
    flags += ["--save_every_sec=1"]
    nodes = [start_node(node, folder, module, flags) for node in (0, 1)]
    first = nodes[0]

    def fault(begin: Callable[[], None], outage: float, mend: Callable[[], None]) -> str:
        errors, began = first.output.count("Error: The learner"), time.monotonic()
        begin()
        noticed = seconds_until(lambda: first.output.count("Error: The learner") > errors, nodes)
        time.sleep(max(0.0, began + outage - time.monotonic()))
        saved = first.frames()
        mend()
        recovered = seconds_until(lambda: first.frames() > saved, nodes)
        assert f"at {saved:,} frames" in first.output, "it did not resume from the last checkpoint"
        return f"{noticed:.1f} s, then {recovered:.0f} s"

    def replace_second() -> None:
        nodes[1] = start_node(1, folder, module, flags)

    try:
        seconds_until(lambda: first.frames() > frames // 5, nodes)
        killed = fault(nodes[1].kill_all, 0, replace_second)
        seconds_until(lambda: first.frames() > frames // 2, nodes)
        cut = fault(
            lambda: ip(1, "link", "set", "wire", "down"), OUTAGE_SECONDS, lambda: ip(1, "link", "set", "wire", "up")
        )
        seconds_until(lambda: first.frames() >= frames, nodes)
        problems = [problem for node in nodes for problem in node.check_the_end({0})]
    finally:
        for node in nodes:
            node.kill_all()
    digests = {re.findall(r"Weights digest: (\w+)", node.output)[-1] for node in nodes}
    problems += ["unlike digests"] * (len(digests) > 1) + ["a second run folder"] * nodes[1].run_dir.exists()
    reward = fmean(evaluate(first.run_dir, 100))
    return [killed, cut, f"{reward:.1f} at {frames / 1e6:.1f}M frames", ", ".join(problems) or "none"]


if __name__ == "__main__":
    rows = []
    with linked_namespaces():
        for title, work in WORK.items():
            with tempfile.TemporaryDirectory() as folder:
                rows.append([title, *train(Path(folder), *work)])
                print(rows[-1], flush=True)
    header = ["Work", "Node killed", f"Link cut for {OUTAGE_SECONDS} s", "Reward over 100 episodes", "Problems"]
    write_section("nodes", table(header, rows), f"On {describe_machine()}, with `--rank_timeout_sec={TIMEOUT}`.")
