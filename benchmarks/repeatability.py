"""Time the Doom benchmark with and without --deterministic, and compare the weights that the runs end with.

    python benchmarks/repeatability.py

It takes about five minutes. Keep the machine otherwise idle.
"""

import hashlib
import tempfile
from pathlib import Path
from statistics import median

from contenders import run
from reporting import describe_machine, has_native_bfloat16, table, write_section
from workloads import OURS, workloads

from sf_core.experiment.checkpoint_file import read_checkpoint
from sf_core.processes.cpus import Cpus

ROUNDS = 3


def speed_and_digest(deterministic: bool) -> tuple[float, str]:
    work = workloads(Cpus.detect().usable, has_native_bfloat16())["doom"]
    flags = {"train_for_env_steps": work.frames[OURS], "device": "cpu", "seed": 1, "deterministic": deterministic}
    with tempfile.TemporaryDirectory() as scratch:
        done = run(OURS, work.flags | work.layouts[OURS][0] | flags, Path(scratch))
        weights = read_checkpoint(max(done.run_dir.glob("checkpoint_p0/checkpoint_*")))["model"].values()
        return done.speed(), hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights)).hexdigest()


def main() -> None:
    rounds = [(speed_and_digest(False), speed_and_digest(True)) for _ in range(ROUNDS)]
    rows = [
        [title, " / ".join(f"{speed:,.0f}" for speed, _ in runs), len({digest for _, digest in runs})]
        for title, runs in zip(("Default", "`--deterministic`"), zip(*rounds, strict=True), strict=True)
    ]
    cost = 1 - median(exact[0] / usual[0] for usual, exact in rounds)
    write_section(
        "repeatability",
        table(["Doom, one seed", "Frames/s in each round", "Distinct results"], rows),
        f"On {describe_machine()}, the median cost is **{cost:.0%}**.",
    )


if __name__ == "__main__":
    main()
