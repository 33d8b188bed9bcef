"""A callback that logs, lengthens the envs and stops the run: python -m sf_examples.curriculum"""

from typing import Any

import sf_core
from sf_examples.episode_statistics import Corridor

LONGEST = 24


class Curriculum:
    """Doubles the corridor's length whenever the agent gets 90% of the way on average, up to LONGEST."""

    def __init__(self) -> None:
        self.length = 3

    def __call__(self, run: Any) -> None:
        run.log("curriculum/length", self.length)
        if (run.mean("distance") or 0) < 0.9 * self.length:
            return
        if self.length == LONGEST:
            run.stop()
        else:
            self.length *= 2
            run.call_envs("set_length", self.length)


if __name__ == "__main__":
    result = sf_core.train(Corridor, callback=Curriculum(), train_for_env_steps=500_000, experiment="curriculum")
    print(f"Stopped after {result.env_steps:,} frames")
