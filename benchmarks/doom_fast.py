"""Time --preset=fast from launch to a good Doom agent, show it on other scenarios, and give Sample Factory the recipe.

    python benchmarks/doom_fast.py

It takes about 45 minutes. Keep the machine otherwise idle.
"""

import argparse
import itertools
import math
import re
import tempfile
from pathlib import Path
from statistics import median

from contenders import Run, run
from reporting import describe_machine, draw_curves, evaluate, table, with_standard_error, write_section
from speed import time_once
from workloads import OURS, SAMPLE_FACTORY, Flags, workloads

from sf_core.processes.cpus import Cpus
from sf_envs.doom.settings import DEFAULTS, FAST

MAZE = "doom_health_gathering_supreme"
OTHERS = {"doom_my_way_home": 900, "doom_defend_the_center": 120}  # most seconds; the first seldom pays a reward
SEEDS = (1, 2, 3, 4, 5)
GOOD, PEERS_FRAMES_TO_GOOD = 20, 2_200_000
LONG_SECONDS = 600
SHARED_FRAMES = 800_000
OURS_ALONE = (
    *("smooth_resize", "rnn_skip", "value_head_gain", "final_gamma", "balance_loss_coeff", "advantage_floor"),
    "measurement_mlp_layers",  # the maze has no measurements
)


def train_fast(env: str, seed: int, seconds: int, folder: Path, until_good: bool = False) -> Run:
    def is_good(output: str) -> bool:
        return until_good and any(float(found) >= GOOD for found in re.findall(r"\| reward (\S+)", output))

    flags: Flags = {"env": env, "preset": "fast", "seed": seed, "train_for_seconds": seconds, "device": "cpu"}
    return run(OURS, flags | {"experiment_summaries_interval": 1}, folder, stop_when=is_good)


def when_good(done: Run) -> tuple[float, float]:
    """Seconds since launch, and frames."""
    good = (point for point in done.curve("reward/reward") if point.value >= GOOD)
    return next(((point.wall_time - done.launched_at, point.env_steps) for point in good), (math.inf, math.inf))


def score(done: Run, digits: int) -> str:
    return with_standard_error(evaluate(done.run_dir, 100), digits)


def shown(number: float, unit: float = 1) -> str:
    return "not reached" if math.isinf(number) else f"{number / unit:,.0f}"


def peers_speed() -> float:
    """With its default recipe, in the fastest of its layouts."""
    work = workloads(Cpus.detect().usable, bfloat16=False)["doom"]
    return max(time_once(SAMPLE_FACTORY, work, layout, "cpu")["speed"] for layout in work.layouts[SAMPLE_FACTORY])


def time_the_maze(scratch: Path) -> None:
    speed = peers_speed()
    peers_seconds = PEERS_FRAMES_TO_GOOD / speed
    runs = [train_fast(MAZE, seed, LONG_SECONDS, scratch / str(seed), until_good=seed != SEEDS[0]) for seed in SEEDS]
    seconds, frames = zip(*map(when_good, runs), strict=True)
    sooner, scored, curve = peers_seconds / median(seconds), score(runs[0], 1), runs[0].curve("reward/reward")
    rows = [
        [f"Seconds from launch to a reward of {GOOD}", *map(shown, seconds), f"**{shown(median(seconds))}**"],
        ["Thousands of frames", *(shown(each, 1000) for each in (*frames, median(frames)))],
    ]
    curves = {f"seed {seed}": done.curve("reward/reward") for seed, done in zip(SEEDS, runs, strict=True)}
    write_section(
        "fast_maze",
        table(["Seed", *map(str, SEEDS), "Median"], rows),
        f"On {describe_machine()}, Sample Factory's default recipe runs at {speed:,.0f} frames/s and would take "
        f"{peers_seconds:,.0f} s, so this is **{sooner:.1f} times** sooner.",
        f"Left running, seed {SEEDS[0]} ends after {curve[-1].wall_time - runs[0].launched_at:.0f} s and "
        f"{curve[-1].env_steps / 1e6:.1f}M frames, with a training reward of {curve[-1].value:.1f}. It then scores "
        f"**{scored}** over 100 episodes.",
        draw_curves("doom_fast_curves.png", {f"{MAZE}, --preset=fast": curves}),
    )


def show_other_scenarios(scratch: Path) -> None:
    rows, panels = [], {}
    for env, seconds in OTHERS.items():
        done = train_fast(env, SEEDS[0], seconds, scratch / env)
        one_update: Flags = {"env": env, "preset": "fast", "seed": SEEDS[0], "train_for_env_steps": 1}
        untrained = run(OURS, one_update, scratch / f"{env} untrained")
        curve = done.curve("reward/reward")
        panels[env] = {f"seed {SEEDS[0]}": curve}
        trained_for = f"{curve[-1].wall_time - done.launched_at:.0f} s, {curve[-1].env_steps / 1e6:.1f}M frames"
        rows.append([f"`{env}`", score(untrained, 2), trained_for, f"**{score(done, 2)}**"])
    header = ["Scenario", "After one update", "Trained for", "Then"]
    write_section("fast_others", table(header, rows), draw_curves("doom_fast_others.png", panels))


def share_the_recipe(scratch: Path) -> None:
    """Both tools get the flags that both have, and the smallest convnet that both have."""
    flags: Flags = {name: value for name, value in (DEFAULTS | FAST).items() if name not in OURS_ALONE}
    flags |= {"env": MAZE, "device": "cpu", "encoder_conv_architecture": "convnet_impala"}
    workers = min(4, Cpus.detect().usable)
    flags |= {
        "num_workers": workers,
        "num_envs_per_worker": 32 // workers // 2 * 2,
        "train_for_env_steps": SHARED_FRAMES,
    }
    flags["lr_schedule"] = "constant"  # its command line refuses linear_decay
    rows = []
    for seed, tool in itertools.product(SEEDS[:3], (SAMPLE_FACTORY, OURS)):
        done = run(tool, flags | {"seed": seed}, scratch / f"{tool} {seed}", "sf_examples.vizdoom.train_vizdoom")
        last = done.curve("reward/reward")[-1]
        rows.append([seed, tool, f"{done.speed():,.0f}", shown(when_good(done)[0]), f"{last.value:.1f}"])
    header = ["Seed", "Tool", "Frames/s", f"Seconds to a reward of {GOOD}", f"Reward at {SHARED_FRAMES:,} frames"]
    write_section("fast_shared", table(header, rows))


def main() -> None:
    parts = {"maze": time_the_maze, "others": show_other_scenarios, "shared": share_the_recipe}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
