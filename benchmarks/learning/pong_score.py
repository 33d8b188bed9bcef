"""Train the default Atari agent on Pong until it wins by 19, score it, and write the result into the docs.

    python -m benchmarks pong_score

It can be stopped and run again.
"""

import argparse
from pathlib import Path
from statistics import fmean, stdev

import sf_core
from benchmarks.reporting import ROOT, draw_curves, evaluate, reward_curve, write_section

STOP_AT = 19
GAMES = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_dir", type=Path, default=ROOT / "train_dir")
    run_dir = parser.parse_args().train_dir / "pong"

    def stop_at_target(run) -> None:
        if (run.mean() or 0) >= STOP_AT:
            run.stop()

    if not any(point.value >= STOP_AT for point in reward_curve(run_dir)):
        sf_core.train("atari_pong", seed=1, train_dir=run_dir.parent, experiment="pong", callback=stop_at_target)
    curve, scores = reward_curve(run_dir), evaluate(run_dir, GAMES)
    passed = next(point.env_steps for point in curve if point.value > 18)
    result = (
        f"Training passes +18 at {passed / 1e6:.1f}M frames. At {curve[-1].env_steps / 1e6:.1f}M the agent scores "
        f"**{fmean(scores):+.1f}** ± {stdev(scores) / GAMES**0.5:.1f} (standard error) over {GAMES} games."
    )
    write_section("pong_score", result, draw_curves("pong_learning_curve.png", {"atari_pong": {"seed 1": curve}}))


if __name__ == "__main__":
    main()
