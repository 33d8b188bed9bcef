"""Slurm's commands, as far as submitit and a sweep use them. Jobs start at once, and a requeued one starts again."""

import os
from pathlib import Path

# Each job is a loop, whose file in $QUEUE holds the id of its task's process.
COMMANDS = {
    "sbatch": """
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        id=$((7 + $(ls "$QUEUE" | grep -c ^script)))
        cp "$1" "$QUEUE/script$id"
        env > "$QUEUE/environment"
        for task in $(seq 0 "${last:-0}"); do
            export JOB=$id SLURM_JOB_ID=$id SLURM_JOB_NODELIST=node
            [ "$last" ] && export JOB=${id}_$task SLURM_JOB_ID=$id$task SLURM_ARRAY_JOB_ID=$id SLURM_ARRAY_TASK_ID=$task
            touch "$QUEUE/$JOB" "$QUEUE/again$JOB"
            (while rm "$QUEUE/again$JOB"; do bash "$QUEUE/script$id"; echo $? > "$QUEUE/status$JOB"; done
                rm "$QUEUE/$JOB") >/dev/null 2>&1 &
        done
        echo Submitted batch job $id
    """,
    "srun": """
        while [[ $1 == -* || $1 == *.out || $1 == *.err ]]; do shift; done
        echo $$ > "$QUEUE/$JOB"
        exec "$@"
    """,
    "squeue": 'ls "$QUEUE" | grep ^[0-9] || true',
    "scontrol": '[ "$1" = requeue ] && touch "$QUEUE/again$2"',
    "scancel": 'task=$(cat "$QUEUE/$1"); kill $(cat /proc/$task/task/*/children); sleep 1; kill -KILL $task',
}


def install(folder: Path, monkeypatch):
    (queue := folder / "queue").mkdir(parents=True)
    for name, script in COMMANDS.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QUEUE", str(queue))
    return queue
