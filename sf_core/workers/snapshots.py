"""Copies of the weights that a learner's listener publishes every so many frames."""

from typing import NamedTuple

from sf_core.learning.weights import SharedWeights


class Snapshots(NamedTuple):
    """Where weights go each time that `every` more frames are learned from. Their version is their frame count."""

    weights: SharedWeights
    every: int

    def due(self, steps_before: int, steps: int) -> bool:
        return steps // self.every > steps_before // self.every
