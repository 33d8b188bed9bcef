"""Kill, freeze and interrupt Doom runs of our own at random, and watch the memory of a long one.

    python -m benchmarks chaos

Each of the four parts takes 5 to 30 minutes. `--only` picks some of them.
"""

import argparse
import contextlib
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from benchmarks.reporting import evaluate, reward_curve, table, write_section
from benchmarks.soundness.watched_run import WatchedRun, wait_for

MAZE = "--env=doom_health_gathering_supreme"
HEARTBEAT_SECONDS, HANG_SECONDS = 3, 60
SMALL = [MAZE, "--preset=fast", "--num_workers=2", "--num_envs_per_worker=4", "--save_every_sec=0.3"]
SUPERVISED = ("learner", "rollout worker", "inference worker", "engine")
TRANSPORTS = ("sockets", "signal_slot")
MEMORY_MINUTES, WARM_UP_MINUTES = 30, 5


Recoveries = dict[tuple[str, signal.Signals], list[float]]  # seconds, by the victim's role and the signal


def strike_at_random(
    folder: Path, seed: int, count: int, transport: str, roles: list[str], signals: list[signal.Signals]
) -> tuple[WatchedRun, Recoveries, list[str]]:
    """Strike one run again and again. A role is drawn first, or nearly every victim would be an engine."""
    draw, problems, recoveries = random.Random(seed), [], defaultdict(list)
    flags = [*SMALL, f"--seed={seed}", "--inference=worker", "--max_restarts=1000", "--train_for_env_steps=1e7"]
    flags += [f"--heartbeat_reporting_interval={HEARTBEAT_SECONDS}", f"--transport={transport}"]
    run = WatchedRun(folder, flags)
    try:
        for number in range(1, count + 1):
            if not run.learns_on(HANG_SECONDS):
                sys.exit(f"No progress before strike {number}:\n{run.output[-3000:]}")
            time.sleep(draw.uniform(0, 0.5))
            role, how = draw.choice(roles), draw.choice(signals)
            victim = draw.choice(wait_for(lambda run=run, role=role: run.processes_by_role()[role], HANG_SECONDS))
            restarts_all = role == "learner" or (transport == "signal_slot" and role != "engine")
            notice = "Warning: Full restart" if restarts_all else "Warning: Restart"
            notices, began = run.output.count(notice), time.monotonic()
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(how)
                if how == signal.SIGSTOP and role not in SUPERVISED:
                    time.sleep(HEARTBEAT_SECONDS + 1)
                    victim.resume()

            if (role, how) == ("runner", signal.SIGKILL):
                found = run.check_the_end({-signal.SIGKILL})
                seconds, run = time.monotonic() - began, WatchedRun(folder, flags)
            else:
                noticed = role not in SUPERVISED or wait_for(
                    lambda run=run, notice=notice, before=notices: run.output.count(notice) > before, HANG_SECONDS
                )
                found = [] if noticed and run.learns_on(HANG_SECONDS) else ["hang"]
                seconds = time.monotonic() - began
            print(f"{number}: {how.name} to the {role}, {seconds:.1f} s", *found, flush=True)
            problems += found
            recoveries[role, how].append(seconds)
        run.process.terminate()
        problems += run.check_the_end({128 + signal.SIGTERM})
    finally:
        run.kill_all()
    return run, recoveries, problems


def cell(seconds: list[float]) -> str:
    return f"{len(seconds)}: {statistics.median(seconds):.1f} s, at most {max(seconds):.1f}" if seconds else "0"


def frames_lost(output: str) -> dict[str, list[int]]:
    """Read the learned frames that each full restart gave up, by the first word of the victim's role."""
    lost = defaultdict(list)
    for part in re.split(r"Warning: Restart \d+ of \d+: The ", output)[1:]:
        if found := re.search(r"([\d,]+) frames were lost", part):
            lost[part.split()[0]].append(int(found[1].replace(",", "")))
    return lost


def kill(folder: Path, seed: int, count: int) -> list[str]:
    columns, sentences, problems = [], [], []
    for transport in TRANSPORTS:
        (folder / transport).mkdir()
        run, recoveries, found = strike_at_random(
            folder / transport, seed, count, transport, [*SUPERVISED], [signal.SIGKILL]
        )
        columns.append([cell(recoveries[role, signal.SIGKILL]) for role in SUPERVISED])
        lost = frames_lost(run.output)
        sentences.append(
            f"With `{transport}`, in {count} kills with seed {seed}: {tally(found)}. A killed learner lost at most "
            f"{max(lost.pop('learner', [0])):,} frames, and the other kills lost {sum(map(sum, lost.values())):,}."
        )
        problems += found
    rows = [[role.capitalize(), *cells] for role, *cells in zip(SUPERVISED, *columns, strict=True)]
    write_section("chaos_kills", table(["Victim", *(f"`{each}`" for each in TRANSPORTS)], rows), *sentences)
    return problems


def strike(folder: Path, seed: int, count: int) -> list[str]:
    roles = [*SUPERVISED, *SUPERVISED[1:], "runner", "helper"]
    run, recoveries, problems = strike_at_random(
        folder, seed, count, "sockets", roles, [signal.SIGKILL, signal.SIGSTOP]
    )
    rows = [
        [role.capitalize(), *(cell(recoveries[role, how]) for how in (signal.SIGKILL, signal.SIGSTOP))]
        for role in (*SUPERVISED, "runner", "helper")
    ]
    first, rewards = reward_curve(run.run_dir)[0].value, evaluate(run.run_dir, 100)
    write_section(
        "chaos_strikes",
        table(["Victim", "Killed", "Frozen"], rows),
        f"In {count} strikes with seed {seed}: {tally(problems)}. The agent began with a reward of {first:.1f}, and "
        f"after {run.frames() / 1e6:.1f}M frames scores {statistics.fmean(rewards):.1f} over 100 episodes.",
    )
    return problems


def interrupt(folder: Path, seed: int, count: int) -> list[str]:
    draw, problems, delays, before_training = random.Random(seed), [], defaultdict(list), 0
    timing = WatchedRun(folder, SMALL)
    began = time.monotonic()
    timing.learns_on(HANG_SECONDS)
    start_up = time.monotonic() - began
    timing.process.terminate()
    problems += timing.check_the_end({128 + signal.SIGTERM})
    for number in range(1, count + 1):
        how, moment = draw.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]), draw.random()
        frames, run = timing.frames(), WatchedRun(folder, [*SMALL, f"--serial_mode={draw.random() < 0.25}"])
        try:
            time.sleep(1.5 * start_up * moment)
            began = time.monotonic()
            run.process.send_signal(how)
            found = run.check_the_end({128 + how, -how})
        finally:
            run.kill_all()
        delays[how].append(run.cleared_at - began)
        before_training += run.frames() == frames
        found += ["lost work"] * (run.frames() < frames)
        print(
            f"{number}: {how.name} after {1.5 * start_up * moment:.1f} s, {delays[how][-1]:.1f} s", *found, flush=True
        )
        problems += found
    rows = [
        [how.name, len(each), f"{statistics.median(each):.1f}", f"{max(each):.1f}"]
        for how, each in sorted(delays.items())
    ]
    write_section(
        "chaos_interrupts",
        table(["Signal", "Runs", "Median seconds until no process is left", "Most"], rows),
        f"In {count} runs with seed {seed}, {before_training} of them stopped during start-up: {tally(problems)}.",
    )
    return problems


def watch_memory(folder: Path, seed: int, count: int) -> list[str]:
    run = WatchedRun(folder, [MAZE, f"--seed={seed}", "--train_for_env_steps=1e9"])
    by_role = defaultdict(dict)
    try:
        for minute in range(1, MEMORY_MINUTES + 1):
            time.sleep(60)
            sizes = run.own_memory_by_role()
            for role, size in (*sorted(sizes.items()), ("all", sum(sizes.values()))):
                by_role[role][minute] = size
        run.process.terminate()
        problems = run.check_the_end({128 + signal.SIGTERM})
    finally:
        run.kill_all()
    shown, settled = [1, *range(5, MEMORY_MINUTES + 1, 5)], range(WARM_UP_MINUTES, MEMORY_MINUTES + 1)
    rows = []
    for role, by_minute in by_role.items():
        slope = statistics.linear_regression(settled, [by_minute[minute] for minute in settled]).slope
        rows.append([role.capitalize(), *(f"{by_minute[minute]:,.0f}" for minute in shown), f"{slope:+.2f}"])
    good = next(
        (f"at {point.env_steps / 1e6:.2f}M" for point in reward_curve(run.run_dir) if point.value >= 20), "never"
    )
    write_section(
        "chaos_memory",
        table(["MiB at minute", *map(str, shown), f"MiB a minute, from minute {WARM_UP_MINUTES} on"], rows),
        f"The run learns from {run.frames() / 1e6:.1f}M frames, and passes a reward of 20 {good}.",
    )
    return problems


def tally(problems: list[str]) -> str:
    counts = Counter(dict.fromkeys(("hang", "orphan", "leftover file", "unloadable run"), 0))
    counts.update(problems)
    return ", ".join(f"**{count} {name}**" if count else f"no {name}" for name, count in counts.items())


def main() -> None:
    parts = {
        "kills": (kill, 100),
        "strikes": (strike, 200),
        "interrupts": (interrupt, 100),
        "memory": (watch_memory, 1),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=1)
    arguments, problems = parser.parse_args(), []
    # With handlers, the run under way is ended too, and no run inherits a signal as ignored, as it would under nohup.
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    for part, count in map(parts.__getitem__, arguments.only):
        with tempfile.TemporaryDirectory() as scratch:
            problems += part(Path(scratch), arguments.seed, count)
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
