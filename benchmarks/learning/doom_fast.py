"""Time --preset=fast from launch to a good Doom agent, show it on other scenarios, and give Sample Factory the recipe.

    python -m benchmarks doom_fast

It takes about an hour. Keep the machine otherwise idle.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.learning.fast_runs import (
    FAST_PRESET,
    RECIPES,
    draw_against_time,
    rewards,
    score,
    shown,
    train,
    when_reached,
)
from benchmarks.peers.contenders import run
from benchmarks.peers.workloads import OURS, SAMPLE_FACTORY, Flags, workloads
from benchmarks.reporting import describe_machine, draw_curves, table, write_section
from benchmarks.speed.against_peers import time_once
from sf_core.processes.machine import Cpus
from sf_envs.doom.settings import DEFAULTS, FAST

MAZE = "doom_health_gathering_supreme"
WAY_HOME, HOME = "doom_my_way_home", 0.9
FIGHTS, FIGHT_SECONDS, FIGHT_EPISODES = ("doom_defend_the_center", "doom_deadly_corridor", "doom_battle"), 120, 50
SEEDS = (1, 2, 3, 4, 5)
GOOD, PEERS_FRAMES_TO_GOOD = 20, 2_200_000
LONG_SECONDS = 600
SHARED_FRAMES = 800_000
OURS_ALONE = (
    *("smooth_resize", "rnn_skip", "value_head_gain", "final_gamma", "balance_loss_coeff", "advantage_floor"),
    *("balance_information", "balance_env_steps", "normalization"),
    "measurement_mlp_layers",  # the maze has no measurements
)
AS_THE_PEER: Flags = {"value_head_gain": 1, "final_gamma": None, "balance_loss_coeff": 0, "advantage_floor": 1e-7}


def peers_speed() -> float:
    """With its default recipe, in the fastest of its layouts."""
    work = workloads(Cpus.detect().usable, bfloat16=False)["doom"]
    return max(time_once(SAMPLE_FACTORY, work, layout, "cpu")["speed"] for layout in work.layouts[SAMPLE_FACTORY])


def time_the_maze(scratch: Path) -> None:
    speed = peers_speed()
    peers_seconds = PEERS_FRAMES_TO_GOOD / speed
    flags = RECIPES[FAST_PRESET] | {"train_for_seconds": LONG_SECONDS}
    runs = [train(MAZE, seed, scratch / str(seed), flags, GOOD if seed != SEEDS[0] else math.inf) for seed in SEEDS]
    seconds, frames = zip(*(when_reached(done, GOOD) for done in runs), strict=True)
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


def find_the_way_home(scratch: Path) -> None:
    flags = RECIPES[FAST_PRESET]
    runs = [train(WAY_HOME, seed, scratch / str(seed), flags, HOME if seed != SEEDS[0] else math.inf) for seed in SEEDS]
    seconds, frames = zip(*(when_reached(done, HOME) for done in runs), strict=True)
    rows = [
        [f"Seconds from launch to a reward of {HOME}", *map(shown, seconds)],
        ["Thousands of frames", *(shown(each, 1000) for each in frames)],
        ["Score over 100 episodes", *(score(done, 2) for done in runs)],
    ]
    curves = {f"seed {seed}": rewards(done) for seed, done in zip(SEEDS, runs, strict=True)}
    picture = draw_curves("doom_fast_way_home.png", {f"{WAY_HOME}, --preset=fast": curves})
    write_section("fast_way_home", table(["Seed", *map(str, SEEDS)], rows), f"On {describe_machine()}.", picture)


def compare_with_the_defaults(scratch: Path) -> None:
    recipes = {name: flags | {"train_for_seconds": FIGHT_SECONDS} for name, flags in RECIPES.items()}
    runs = {
        env: {name: train(env, SEEDS[0], scratch / env / name, recipes[name]) for name in recipes} for env in FIGHTS
    }
    rows = [[f"`{env}`", *(score(done, 2, FIGHT_EPISODES) for done in own.values())] for env, own in runs.items()]
    picture = draw_against_time("doom_fast_others.png", runs)
    write_section("fast_others", table(["Scenario", *RECIPES], rows), f"On {describe_machine()}.", picture)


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
        own = flags | {"seed": seed} | (AS_THE_PEER if tool == OURS else {})
        done = run(tool, own, scratch / f"{tool} {seed}", "sf_examples.vizdoom.train_vizdoom")
        last = done.curve("reward/reward")[-1]
        rows.append([seed, tool, f"{done.speed():,.0f}", shown(when_reached(done, GOOD)[0]), f"{last.value:.1f}"])
    header = ["Seed", "Tool", "Frames/s", f"Seconds to a reward of {GOOD}", f"Reward at {SHARED_FRAMES:,} frames"]
    write_section("fast_shared", table(header, rows))


def main() -> None:
    parts = {"maze": time_the_maze, "home": find_the_way_home, "others": compare_with_the_defaults}
    parts["shared"] = share_the_recipe
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
