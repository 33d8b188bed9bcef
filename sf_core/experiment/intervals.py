"""Student's confidence interval for a mean, over episodes or over seeds."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

CONFIDENCE = 0.95


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the interval for the mean of `values`. One value alone gives an infinite one."""
    mean, half = fmean(values), float(margin(np.array(values)))
    return mean - half, mean + half


def describe_interval(values: Sequence[float]) -> str:
    return "{:.2f} to {:.2f}".format(*confidence_interval(values)) if len(values) > 1 else "-"


def margin(samples: np.ndarray) -> np.ndarray:
    """Return half the interval's width for the mean of `samples` along their first axis."""
    if len(samples) < 2:
        return np.full(samples.shape[1:], math.inf)
    return student_quantile(len(samples) - 1) * samples.std(0, ddof=1) / math.sqrt(len(samples))


def student_quantile(degrees: int) -> float:
    """Compute the t for which CONFIDENCE of Student's distribution lies between -t and t."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is proportional to cos(angle)^(degrees - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
