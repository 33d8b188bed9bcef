"""Deriving seeds for each part of a run, and saving and restoring the global random generators."""

import contextlib
import random
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from sf_core.envs.wrappers import is_pettingzoo, layers_of
from sf_core.process_state import restoring_python_generator, shared_between_threads


def seed_or_random(seed: int | None) -> int:
    return secrets.randbelow(2**31) if seed is None else seed


def derive_seeds(seed: int, env_steps: int, purpose: str, count: int) -> list[int]:
    """Derive `count` seeds, independent for each `purpose`.

    `env_steps` keeps a resumed run from replaying its start.
    """
    sequence = np.random.SeedSequence([seed, env_steps, *purpose.encode()])
    return (sequence.generate_state(count) >> 1).tolist()


def seed_after(seed: int, restarts: int) -> int:
    """Return the seed to use after `restarts` restarts.

    The old one would replay the episodes, and perhaps the fault.
    """
    return derive_seeds(seed, restarts, "restart", 1)[0] if restarts else seed


def seed_global_generators(seed: int) -> None:
    """Seed Python, NumPy and PyTorch. Many envs use these, and forked workers would all draw the same numbers."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_spaces(env: Any, seed: int) -> None:
    """Seed the spaces of an env, its wrappers and its copies. Gymnasium's `reset` does not, and envs draw from them."""
    spaces: dict[int, Space] = {}
    for layer in layers_of(env, every_copy=True):
        for name in ("observation_space", "action_space"):
            held = getattr(layer, name, None)
            found = map(held, layer.possible_agents) if callable(held) and is_pettingzoo(layer) else [held]
            spaces |= {id(space): space for space in found if isinstance(space, Space)}
    for space, space_seed in zip(spaces.values(), derive_seeds(seed, 0, "spaces", len(spaces)), strict=True):
        space.seed(space_seed)


@shared_between_threads
def restoring_global_generators() -> Iterator[None]:
    """Restore the Python, NumPy and PyTorch generators on exit, for work that seeds them in the caller's process."""
    numpy = np.random.get_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    with restoring_python_generator(), restoring_torch_generator():
        yield
    if gpus is None:  # They could not be read, and would start from our seed.
        torch.cuda.manual_seed_all(torch.initial_seed())
    else:
        torch.cuda.set_rng_state_all(gpus)
    np.random.set_state(numpy)


@shared_between_threads
def restoring_torch_generator() -> Iterator[None]:
    """Restore PyTorch's CPU generator on exit, for building a model whose initial weights are discarded."""
    with torch.random.fork_rng(()):
        yield


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global CPU generators inside the block and restore them after it, for others in the same process."""
    python = random.getstate()
    numpy = np.random.get_state()
    cpu = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


class GlobalGenerators:
    """A seeded state of the global CPU generators. Each `with` block goes on from where the last one left it.

    This is entered at every step of an env, so it leaves restoring the earlier state to a surrounding `own_randomness`.
    """

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.MT19937(seed)
        self._torch = torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        self._usual_numpy = get_bit_generator()
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        torch.set_rng_state(self._torch)

    def __exit__(self, *error: object) -> None:
        self._python = random.getstate()
        set_bit_generator(self._usual_numpy)
        self._torch = torch.get_rng_state()
