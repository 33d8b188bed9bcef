"""Time whole runs compiled and eagerly, in turn, and write the results up.

    python -m benchmarks compiling

Keep the machine otherwise idle. It uses a cache of its own, so each model's first run has to compile.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.peers.contenders import Run, run
from benchmarks.peers.workloads import OURS, Flags
from benchmarks.reporting import describe_machine, table, write_section

CARTPOLE = {"env": "CartPole-v1"}
WORKS: dict[str, tuple[Flags, int]] = {  # the flags, and the steps of an eager run
    "CartPole": (CARTPOLE, 50_000),
    "CartPole, V-trace": (CARTPOLE | {"with_vtrace": True}, 50_000),
    "CartPole, a GRU of 64": (CARTPOLE | {"use_rnn": True, "rnn_type": "gru", "rnn_size": 64}, 30_000),
    "CartPole, attention": (CARTPOLE | {"use_rnn": True}, 50_000),
    "HalfCheetah": ({"env": "mujoco_halfcheetah"}, 30_000),
    "Pendulum, SAC": ({"env": "Pendulum-v1", "algo": "SAC"}, 1500),
}
LONGER = 3  # a compiled run takes this many times as many steps


def train(flags: Flags, steps: int, wanted: str, scratch: Path) -> Run:
    return run(OURS, flags | {"train_for_env_steps": steps, "compile": wanted}, Path(tempfile.mkdtemp(dir=scratch)))


def seconds_to_start(done: Run) -> float:
    return done.curve("perf/_fps")[0].wall_time - done.launched_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each kind")
    rounds, rows = parser.parse_args().rounds, []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for title, (flags, steps) in WORKS.items():
            cold, compiled, eager = train(flags, steps, "on", Path(scratch)), [], []
            for _ in range(rounds):
                compiled.append(train(flags, LONGER * steps, "on", Path(scratch)))
                eager.append(train(flags, steps, "off", Path(scratch)))
            fast, slow = (median(each.speed() for each in runs) for runs in (compiled, eager))
            starts = (f"{median(map(seconds_to_start, runs)):.1f}" for runs in ([cold], compiled, eager))
            rows.append([title, f"{fast:,.0f}", f"{slow:,.0f}", f"**{fast / slow:.1f}**", " / ".join(starts)])
            print(*rows[-1], sep=", ", flush=True)
    header = ["Work", "Compiled, steps/s", "Eager", "Ratio", "Seconds to start: compiling / cached / eager"]
    method = f"Medians of {rounds} runs" if rounds > 1 else "One run of each"
    write_section("compiling", table(header, rows), f"{method}, on {describe_machine()}.")


if __name__ == "__main__":
    main()
