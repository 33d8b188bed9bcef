"""A sweep on a real Slurm, whose jobs are preempted and then run out of time.

Run it as: benchmarks/with_slurm.sh python benchmarks/slurm_sweep.py
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from reporting import table, write_section
from watched_run import wait_for

from sf_core.processes.machine import Cpus

SWEEP = [sys.executable, "-m", "sf_core", "sweep", "--backend=slurm", "--slurm_cpus_per_job=1", "--slurm_timeout=3"]
SWEEP += ["--env=CartPole-v1", "--train_for_env_steps=2e6", "--grid", "learning_rate=1e-4,1e-3"]

with tempfile.TemporaryDirectory() as folder, subprocess.Popen(SWEEP, cwd=folder) as sweep:

    def logs() -> dict[str, str]:
        return {path.parts[-3]: path.read_text() for path in sorted(Path(folder).glob("*/*/*/*/sf_log.txt"))}

    assert wait_for(lambda: sum("| reward" in text for text in logs().values()) == 2, 120), "the jobs did not start"
    everything = f"--cpus-per-task={Cpus.detect().usable}"
    subprocess.run(["srun", "--partition=urgent", everything, "true"], check=True)
    status, rows = sweep.wait(), []
    for name, text in logs().items():
        stopped = [f"{int(frames):,}" for frames in re.findall(r"Collected \{0: (\d+)", text)]
        resumed = re.findall(r"Resuming from \S+ at ([\d,]+) frames", text)
        rows.append([f"`{name}`", " / ".join(stopped[:-1]), " / ".join(resumed), stopped[-1]])

version = subprocess.check_output(["sinfo", "--version"], text=True).split()[-1]
header = ["Run", "Stopped by Slurm at frame", "Resumed at", "Finished at"]
write_section("slurm", table(header, rows), f"On Slurm {version}, the sweep exits with status {status}.")
