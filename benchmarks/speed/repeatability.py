"""Time the default commands with a seed, which makes them repeat, and with --deterministic=False.

    python -m benchmarks repeatability

It takes about five minutes. Keep the machine otherwise idle.
"""

import hashlib
import tempfile
from statistics import median

import sf_core
from benchmarks.reporting import describe_machine, table, write_section
from sf_core.storage.checkpoints import read_checkpoint

ROUNDS = 5
FRAMES = {"doom_health_gathering_supreme": 200_000, "CartPole-v1": 400_000}


def speed_and_digest(env: str, deterministic: bool | None) -> tuple[float, str]:
    flags = {"train_for_env_steps": FRAMES[env], "device": "cpu", "seed": 1, "score_episodes": 0, "quiet": True}
    with tempfile.TemporaryDirectory() as scratch:
        result = sf_core.train(env, train_dir=scratch, deterministic=deterministic, **flags)
        weights = read_checkpoint(max(result.run_dir.glob("checkpoint_p0/checkpoint_*")))["model"].values()
        return result.fps, hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights)).hexdigest()


def main() -> None:
    rows = []
    for env in FRAMES:
        rounds = [(speed_and_digest(env, None), speed_and_digest(env, False)) for _ in range(ROUNDS)]
        row = [f"`{env}`"]
        for runs in zip(*rounds, strict=True):
            row.append(f"{median(speed for speed, _ in runs):,.0f}, {len({digest for _, digest in runs})}")
        rows.append([*row, f"{1 - median(exact[0] / free[0] for exact, free in rounds):.0%}"])
    header = ["Env", "With a seed: frames/s, distinct results", "With `--deterministic=False`", "Cost"]
    write_section(
        "repeatability",
        table(header, rows),
        f"On {describe_machine()}. Speeds are medians, and the cost is the median over the pairs.",
    )


if __name__ == "__main__":
    main()
