"""Run one benchmark by its name, from the project's folder: python -m benchmarks NAME [--help]"""

import runpy
import sys

BENCHMARKS = {
    "speed": ("speed.against_peers", "Speed, memory and start-up against the peers"),
    "features": ("features", "The speed and memory of every function and command, at two sizes"),
    "compiling": ("speed.compiling", "What compiling gains, and how long it takes"),
    "transports": ("speed.transports", "The speed of the two transports"),
    "repeatability": ("speed.repeatability", "The cost of --deterministic"),
    "simulators": ("speed.simulators", "Speed and time to a score against rsl_rl, on a simulator of tensors"),
    "suite": ("learning.suite", "Which small envs the default recipe solves"),
    "sac": ("learning.sac", "SAC's scores after few steps"),
    "cloning": ("learning.cloning", "A clone's scores"),
    "search": ("learning.search", "What a search gains"),
    "doom_fast": ("learning.doom_fast", "How soon --preset=fast learns on Doom"),
    "doom_corridor": ("learning.doom_corridor", "What shaping and a curriculum gain in Doom's deadly corridor"),
    "atari_fast": ("learning.atari_fast", "How soon --preset=fast learns on Pong and Breakout"),
    "doom_scores": ("learning.doom_scores", "Doom's scores with the default settings"),
    "mujoco_scores": ("learning.mujoco_scores", "MuJoCo's scores with the default settings"),
    "pong_score": ("learning.pong_score", "Pong's score with the default settings"),
    "chaos": ("soundness.chaos", "What happens when processes are killed, frozen or interrupted"),
    "compare_commits": ("soundness.compare_commits", "Whether two commits give the same results"),
    "migration": ("soundness.migration", "Agents and envs passed to and from Sample Factory"),
    "gpu": ("gpu", "Whether the CUDA path works on your GPU"),
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in BENCHMARKS:
        runpy.run_module(f"benchmarks.{BENCHMARKS[name][0]}", run_name="__main__", alter_sys=True)
        return
    print(__doc__, "", *(f"  {each:17}{about}" for each, (_, about) in BENCHMARKS.items()), sep="\n")
    sys.exit(0 if name in ("-h", "--help") else 2)


if __name__ == "__main__":
    main()
