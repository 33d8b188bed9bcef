"""Time the same training with each transport, with 2 and with 14 rollout workers.

    python -m benchmarks transports

It needs the signal-slot extra, and takes about ten minutes. Keep the machine otherwise idle.
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.peers.contenders import run
from benchmarks.peers.workloads import OURS, Flags
from benchmarks.reporting import describe_machine, table, write_section

ROUNDS, SECONDS = 3, 8
TRANSPORTS, WORKERS = ("sockets", "signal_slot"), (2, 14)
CARTPOLE = {"env": "CartPole-v1", "preset": "basic", "num_epochs": 1, "batch_size": 1024, "num_batches_per_epoch": 1}
WORKS: dict[str, Flags] = {
    "CartPole, an inference worker, 2 envs each": CARTPOLE | {"inference": "worker", "num_envs_per_worker": 2},
    "CartPole, inline inference, 16 envs each": CARTPOLE | {"inference": "inline", "num_envs_per_worker": 16},
    "Doom, an inference worker, 2 envs each": {
        "env": "doom_health_gathering_supreme",
        "inference": "worker",
        "num_envs_per_worker": 2,
    },
}


def speed(flags: Flags, workers: int, transport: str) -> float:
    flags = flags | {"num_workers": workers, "transport": transport, "device": "cpu", "train_for_seconds": SECONDS}
    with tempfile.TemporaryDirectory() as scratch:
        return run(OURS, flags, Path(scratch)).speed()


def main() -> None:
    rows = []
    for title, flags in WORKS.items():
        for workers in WORKERS:
            rounds = [[speed(flags, workers, transport) for transport in TRANSPORTS] for _ in range(ROUNDS)]
            ratios = sorted(queues / sockets for sockets, queues in rounds)
            speeds = [f"{median(each):,.0f}" for each in zip(*rounds, strict=True)]
            rows.append([title, workers, *speeds, f"**{median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})"])
            print(*rows[-1], flush=True)
    header = ["Work", "Rollout workers", "`sockets`, frames/s", "`signal_slot`, frames/s", "Ratio"]
    write_section("transports", table(header, rows), f"On {describe_machine()}.")


if __name__ == "__main__":
    main()
