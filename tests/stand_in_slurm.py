"""Slurm's commands, as far as submitit and a sweep use them. Jobs start at once, and a requeued one starts again."""

import os
from pathlib import Path

# Each job is a loop, whose file in $QUEUE holds the id of its task's process.
COMMANDS = {
    "sbatch": """
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        cp "$1" "$QUEUE/script"
        env > "$QUEUE/environment"
        for task in $(seq 0 "$last"); do
            export SLURM_JOB_ID=7$task SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task SLURM_JOB_NODELIST=node
            touch "$QUEUE/7_$task" "$QUEUE/again$task"
            (while rm "$QUEUE/again$task"; do bash "$QUEUE/script"; echo $? > "$QUEUE/status$task"; done
                rm "$QUEUE/7_$task") >/dev/null 2>&1 &
        done
        echo Submitted batch job 7
    """,
    "srun": """
        while [[ $1 == -* || $1 == *.out || $1 == *.err ]]; do shift; done
        echo $$ > "$QUEUE/7_$SLURM_ARRAY_TASK_ID"
        exec "$@"
    """,
    "squeue": 'ls "$QUEUE" | grep ^7_ || true',
    "scontrol": '[ "$1" = requeue ] && touch "$QUEUE/again${2#7_}"',
}


def install(folder: Path, monkeypatch):
    (queue := folder / "queue").mkdir(parents=True)
    for name, script in COMMANDS.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QUEUE", str(queue))
    return queue
