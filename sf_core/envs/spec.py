"""What the rest of the system needs to know of an env."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces

from sf_core.envs.actions import ActionLayout
from sf_core.envs.masks import MaskReader
from sf_core.envs.observations import MASK_KEY, Arrays, ObservationLayout
from sf_core.envs.plain_spaces import from_plain, to_plain

Value = TypeVar("Value")


class AgentSpec(NamedTuple):
    """The slot of one agent, in an env that has several. Agents with the same spaces are of one kind."""

    name: str
    kind: int = 0


@dataclass(frozen=True)
class EnvSpec:
    observation_space: spaces.Space  # these two are of one slot, of kind 0
    action_space: spaces.Space
    frameskip: int = 1
    mask_in_info: bool = False
    num_agents: int = 1  # of one env: more for a vector env, or for several agents
    rescale_actions: bool = True
    can_draw: bool = False
    agents: tuple[AgentSpec, ...] = ()
    other_kinds: tuple["EnvSpec", ...] = ()
    reward_shaping: Any = None  # the env's own scheme, if it lets one be set

    def __post_init__(self) -> None:
        _ = self.observations, self.actions  # refuses an unsupported space now

    @cached_property
    def observations(self) -> ObservationLayout:
        return ObservationLayout(self.observation_space)

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(self.action_space, self.rescale_actions)

    @cached_property
    def masks(self) -> MaskReader | None:
        has_mask = self.observations.has_mask or self.mask_in_info
        return MaskReader(self.actions) if has_mask and self.actions.choices else None

    @cached_property
    def kinds(self) -> tuple["EnvSpec", ...]:
        """What a model is built for."""
        return (replace(self, num_agents=1, agents=(), other_kinds=()), *self.other_kinds) if self.agents else (self,)

    @property
    def agent_kinds(self) -> list[int]:
        """An env of one agent has one seat, and so has each env of a vector."""
        return [agent.kind for agent in self.agents] or [0]

    @property
    def games(self) -> int:
        """How many one env plays side by side."""
        return self.num_agents // len(self.agent_kinds)

    @property
    def has_images(self) -> bool:
        return any(kind.observations.has_images for kind in self.kinds)

    @property
    def has_box_actions(self) -> bool:
        return any(part.continuous for kind in self.kinds for part in kind.actions.parts)

    @property
    def action_columns(self) -> int:
        return max(kind.actions.columns for kind in self.kinds)

    @cached_property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of all that the policy acts on: the observation's fields, and any mask.

        Each further kind adds its own, which the slots of other kinds leave unused.
        """
        inputs = {field.key: (field.shape, field.dtype) for field in self.observations.fields}
        for kind, other in enumerate(self.other_kinds, 1):
            inputs |= {_key_of(kind, key): form for key, form in other.inputs.items()}
        return inputs | ({MASK_KEY: ((self.masks.size,), np.dtype(bool))} if self.masks else {})

    def inputs_of(self, kind: int, arrays: Mapping[str, Value]) -> dict[str, Value]:
        return {key: arrays[_key_of(kind, key)] for key in self.kinds[kind].inputs}

    def random_actions(self, random: np.random.Generator, inputs: Arrays) -> np.ndarray:
        """A row of allowed actions for each slot of some whole envs."""
        count = len(next(iter(inputs.values())))
        rows, kinds = np.zeros((count, self.action_columns), np.float32), np.resize(self.agent_kinds, count)
        for kind, spec in enumerate(self.kinds):
            drawn = spec.actions.sample(random, self.inputs_of(kind, inputs).get(MASK_KEY), count)
            rows[kinds == kind, : spec.actions.columns] = drawn[kinds == kind]
        return rows

    def allocate(self, *leading: int) -> Arrays:
        return {key: np.zeros((*leading, *shape), dtype) for key, (shape, dtype) in self.inputs.items()}

    def read(
        self, observation: Any, info: Mapping[str, Any], leading: tuple[int, ...] = (), acts: np.ndarray | bool = True
    ) -> Arrays:
        """The policy's inputs. `acts` is false for an episode's final observation, whose mask may allow nothing."""
        inputs = {}
        for field in self.observations.fields:
            inputs[field.key] = field.read(observation, leading)
        if self.masks:
            mask = (observation if self.observations.has_mask else info).get(MASK_KEY)
            inputs[MASK_KEY] = self.masks.read(mask, leading, acts & info.get(f"_{MASK_KEY}", True))
        return inputs

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "EnvSpec":
        observation, action = from_plain(plain["observation"]), from_plain(plain["action"])
        return cls(observation, action, plain["frameskip"], plain["mask_in_info"])

    def to_plain(self) -> dict[str, Any]:
        both = {"observation": to_plain(self.observation_space), "action": to_plain(self.action_space)}
        return both | {"frameskip": self.frameskip, "mask_in_info": self.mask_in_info}

    def fits(self, other: "EnvSpec") -> bool:
        """Whether a model built for one works on the other."""
        mine, theirs = ([(field.key, field.shape) for field in spec.observations.fields] for spec in (self, other))
        return mine == theirs and self.actions.parts == other.actions.parts

    def __str__(self) -> str:
        return " ".join(f"observations {self.observation_space}, actions {self.action_space}".split())


def _key_of(kind: int, key: str) -> str:
    return f"{key} of kind {kind}" if kind else key
