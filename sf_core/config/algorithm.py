"""How an algorithm describes itself to the settings, which are resolved before PyTorch is imported."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sf_core.config.sections import Config

Values = Mapping[str, Any]  # Flags' values, by their names.


@dataclass(frozen=True)
class EnvTraits:
    """What a recipe may know of the env and the model. The env's name is not among these."""

    has_images: bool = False
    num_agents: int = 1  # These are the agents of one env, or the copies in a vector env.
    num_envs: int = 1  # These are the envs that each policy learns from.
    is_multi_agent: bool = False
    input_size: int = 0
    action_size: int = 1
    has_custom_model: bool = False
    is_untuned: bool = True  # It is false if a family, a preset or a stored run has chosen the learning settings.


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm's name, flags and defaults. Its package declares one, and `settings/algorithms.py` lists it.

    Attributes:
        name: What a run stores as --algo.
        short_name: What messages call it. --algo takes this too.
        title: What a model card calls it.
        implementation: Its subclass of `Algorithm`, as "module:Class". It is imported only when a run needs it.
        sections: The dataclasses of the flags that it alone reads.
        defaults: Its defaults for the common flags, where they differ from the flags' own.
        recipe: Yields the defaults that depend on the env and on other flags. The first choice for a flag stands, and
            is among the values from then on.
        derived: Returns the values that follow from the others, once those are final.
        check: Raises UsageError if the flags do not fit each other.
        after_cloning: Returns the defaults with which it improves on a clone, given the env's frameskip.
        documented_defaults: What the help shows of its defaults and its recipe, by where they apply.
        search_space: What a search tunes unless it is told otherwise.
        mutable_flags: What population-based training changes, besides the learning rate and the discount.
    """

    name: str
    short_name: str
    title: str
    implementation: str
    sections: tuple[type, ...]
    defaults: Values = field(default_factory=dict)
    recipe: Callable[[Values, EnvTraits], Iterable[Values]] = lambda values, env: ()
    derived: Callable[[Values], Values] = lambda values: {}
    check: Callable[[Config], None] = lambda config: None
    after_cloning: Callable[[Values, int], Values] = lambda values, frameskip: {}
    documented_defaults: Mapping[str, Values] = field(default_factory=dict)
    search_space: Values = field(default_factory=dict)
    mutable_flags: tuple[str, ...] = ()


class Unused(NamedTuple):
    """Flags that have no effect in a run, and the reason.

    Giving one is refused, unless the flag `switch`, which turns them off, is given too. A sweep may vary that switch.
    """

    names: str  # The names are separated by spaces.
    reason: str
    switch: str = ""
