"""What the rest of the system needs to know of an env."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sf_core.envs.actions import ActionLayout
from sf_core.envs.masks import MaskReader
from sf_core.envs.observations import MASK_KEY, Arrays, ObservationLayout
from sf_core.envs.plain_spaces import from_plain, to_plain


@dataclass(frozen=True)
class EnvSpec:
    observation_space: spaces.Space  # these two are of one slot
    action_space: spaces.Space
    frameskip: int = 1
    mask_in_info: bool = False
    slots: int = 1  # of one env: more for a vector env
    rescale_actions: bool = True
    can_draw: bool = False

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

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of all that the policy acts on: the observation's fields, and any mask."""
        inputs = {field.key: (field.shape, field.dtype) for field in self.observations.fields}
        return inputs | ({MASK_KEY: ((self.masks.size,), np.dtype(bool))} if self.masks else {})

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
