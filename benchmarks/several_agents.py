"""Train by self-play, in a team, in a population and in a Doom duel, and write the results into the docs.

    python benchmarks/several_agents.py

It takes about 25 minutes on a machine that is otherwise idle. `--only` picks some of the parts.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from matplotlib.image import imsave
from reporting import PICTURES, describe_machine, run_command, table, with_standard_error, write_section

from sf_core.storage.folder import RunFolder
from sf_core.storage.summaries import read_curve

GAMES = 1000
SEEDS, POPULATION = (1, 2, 3), 4
DUEL_SECONDS = 180


def play(run_dir: Path, games: int, *players: object, greedy: bool = False) -> list[dict[str, float]]:
    flags = [f"--max_num_episodes={games}", "--seed=0", "--csv_folder_name=.", "--num_envs_per_worker=16"]
    run_command("eval", run_dir, *flags, f"--eval_deterministic={greedy}", "--players", *map(str, players))
    with (run_dir / "eval_p0.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def timed_training(run_dir: Path, *flags: str) -> str:
    began = time.monotonic()
    run_command("train", run_dir, "--seed=1", *flags)
    frames = read_curve(RunFolder(run_dir).summaries, "reward/reward")[-1].env_steps
    return f"{time.monotonic() - began:.0f} s and {frames / 1e6:.1f}M frames"


def summary(games: list[dict[str, float]]) -> str:
    return with_standard_error([game["reward"] for game in games], 1)


def self_play(run_dir: Path) -> None:
    flags = ["--env=pettingzoo_connect_four", "--self_play", "--train_for_seconds=580", "--save_milestones_sec=30"]
    took, rows = timed_training(run_dir, *flags), []
    early = min(run_dir.glob("checkpoint_p0/milestones/*.pth"))
    matches = [("A random player", "random", False), ("Itself after 30 s", early, False)]
    for label, opponent, greedy in (*matches, ("A random player, with its most likely moves", "random", True)):
        games = play(run_dir, GAMES, 0, opponent, greedy=greedy)
        won, lost = (round(sum(game[f"wins_{player}"] for game in games)) for player in (1, 2))
        rows.append([label, won, GAMES - won - lost, lost])
    rating = read_curve(RunFolder(run_dir).summaries, "self_play/rating")[-1].value
    write_section(
        "self_play",
        table(["Against", "Won", "Drawn", "Lost"], rows),
        f"On {describe_machine()}, after {took}, with a rating of {rating:,.0f}.",
    )


def teams(folder: Path) -> None:
    rows = []
    for env, players in (("simple_spread", [0]), ("simple_speaker_listener", [0, 1])):
        took = timed_training(folder / env, f"--env=pettingzoo_{env}", "--train_for_env_steps=600_000")
        scores = [summary(play(folder / env, 200, *each)) for each in (["random"], players)]
        rows.append([f"`pettingzoo_{env}`", len(players), took, *scores])
    write_section("teams", table(["Env", "Policies", "Trained for", "Random play", "Trained"], rows))


def population(folder: Path) -> None:
    rows = []
    for seed in SEEDS:
        rows.append([seed])
        for with_pbt in (False, True):
            run_dir, flags = folder / f"{seed}-{with_pbt}", ["--env=CartPole-v1", "--train_for_env_steps=100_000"]
            flags += [
                f"--num_policies={POPULATION}",
                f"--with_pbt={with_pbt}",
                "--learning_rate=1e-5",
                "--preset=basic",
            ]
            run_command("train", run_dir, *flags, f"--seed={seed}")
            curves = (read_curve(RunFolder(run_dir, each).summaries, "reward/reward") for each in range(POPULATION))
            rows[-1].append(" / ".join(f"{curve[-1].value:.0f}" for curve in curves))
    write_section("population", table(["Seed", "Without PBT", "With PBT"], rows))


def duel(run_dir: Path) -> None:
    flags = ["--env=doom_duel", "--num_policies=2", "--preset=fast", "--timelimit=1", "--num_envs_per_worker=4"]
    took = timed_training(run_dir, *flags, f"--train_for_seconds={DUEL_SECONDS}")
    run_command("enjoy", run_dir, "--players", "0", "1", "--save_video", "--max_num_episodes=1", "--seed=0")
    frames = imageio_ffmpeg.read_frames(str(run_dir / "replay.mp4"))
    (width, height), pictures = next(frames)["size"], [each for number, each in enumerate(frames) if number == 350]
    imsave(PICTURES / "doom_duel.png", np.frombuffer(pictures[0], np.uint8).reshape(height, width, 3))
    curves = [read_curve(RunFolder(run_dir, policy).summaries, "reward/reward") for policy in (0, 1)]
    rewards = " and ".join(f"{curve[0].value:.1f} to {curve[-1].value:.1f}" for curve in curves)
    write_section("duel", f"After {took} for policy 0, the two shaped rewards have gone from {rewards}.")


def main() -> None:
    parts = {part.__name__: part for part in (self_play, teams, population, duel)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch, name))


if __name__ == "__main__":
    main()
