"""The description of an env that buffers, models and checkpoints are built from."""

import logging
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces

from sf_core.config.sections import ModelConfig
from sf_core.envs.actions import ActionLayout, MaskReader
from sf_core.envs.arrays import Device, zeros
from sf_core.envs.field_groups import FieldGroup
from sf_core.envs.observations import PLAIN_KEY, Arrays, ImageField, ObservationField, ObservationLayout
from sf_core.envs.spaces import MASK_KEY, Path, from_plain, grouped, leaves, parts_by_key, to_plain
from sf_core.errors import UsageError

log = logging.getLogger(__name__)


# These are the keys of a model's two inputs that the env does not give.
LAST_ACTION = "last action"
LAST_REWARD = "last reward"

Value = TypeVar("Value")


class AgentSpec(NamedTuple):
    """One agent of a multi-agent env. Agents with the same spaces have the same `kind`."""

    name: str
    kind: int = 0


@dataclass(frozen=True)
class EnvSpec:
    """An env's spaces, agents and frameskip, as found by the start-up check."""

    observation_space: spaces.Space  # Both spaces are those of one agent of kind 0.
    action_space: spaces.Space
    frameskip: int = 1
    mask_in_info: bool = False
    num_agents: int = 1  # It is more than 1 for a vector env or a multi-agent env.
    rescale_actions: bool = True
    can_draw: bool = False
    agents: tuple[AgentSpec, ...] = ()  # It is empty unless the env is multi-agent.
    other_kinds: tuple["EnvSpec", ...] = ()  # These are the specs of the agents of kinds 1, 2 and so on.
    reward_shaping: Any = None  # This is the env's own scheme, if it lets one be set.
    signature: str = ""  # `signature_of` describes it.
    code_hash: str = ""  # It covers the classes of the env and its wrappers, if any is the user's own.
    grid_keys: tuple[str, ...] = ()  # These fields are read as codes.
    likely_grid_keys: tuple[str, ...] = ()  # These images looked like codes to the start-up check.
    squash_actions: bool = False
    varying_text_keys: tuple[str, ...] = ()  # The model cannot read this text, and it is not always the same.
    copies_differ: bool = False  # Their signatures differ if each draws an argument at random.
    uses_mujoco: bool = False
    unlike_single: bool = False  # It is true if this batched env fills the single env's spaces with other values.
    has_one_copy: bool = False  # It is true if a second env cannot be built beside the first.
    reads_last_action: bool = False
    reads_last_reward: bool = False
    action_names: tuple[str, ...] = ()  # The env may name each option of each choice.
    tensor_device: Device = None  # A simulator, which is a batched env that gives tensors, has them there.
    critic_keys: tuple[str, ...] = ()  # The critic alone reads these keys of the observation.
    normalized_keys: tuple[str, ...] = ()  # If there are any, only these fields are standardised.

    def __post_init__(self) -> None:
        _ = self.observations, self.actions  # This refuses an unsupported space at once.
        if len({field.key for field in self.fields}) < len(self.fields):
            raise UsageError(f"The keys {LAST_ACTION!r} and {LAST_REWARD!r} are the model's own. Rename the env's.")

    @cached_property
    def observations(self) -> ObservationLayout:
        return ObservationLayout(self.observation_space, self.grid_keys)

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(self.action_space, self.rescale_actions, self.squash_actions)

    @cached_property
    def last_step_fields(self) -> list[ObservationField]:
        """The agent's last action and reward, if the model reads them."""
        sizes = {LAST_ACTION: self.actions.as_input.size} if self.reads_last_action else {}
        sizes |= {LAST_REWARD: 1} if self.reads_last_reward else {}
        return [ObservationField((key,), spaces.Box(-np.inf, np.inf, (size,))) for key, size in sizes.items()]

    @property
    def fields(self) -> list[ObservationField]:
        """All that the model reads: the observation's fields, then those of the last step."""
        return [*self.observations.fields, *self.last_step_fields]

    @cached_property
    def observed_groups(self) -> list[FieldGroup]:
        """The observation's fields as they are stored. Vectors share an array if the model treats them alike."""

        def treatment(field: ObservationField) -> Hashable:
            if field.is_image or field.key == PLAIN_KEY:  # Only that key is shifted and scaled by the flags.
                return field.key
            return field.dtype, self.is_for_critic(field), field.key in self.normalized_keys

        return [FieldGroup(fields) for fields in grouped(self.observations.fields, treatment)]

    @cached_property
    def groups(self) -> list[FieldGroup]:
        """All that the model reads, as it is stored."""
        return [*self.observed_groups, *(FieldGroup([field]) for field in self.last_step_fields)]

    def is_for_critic(self, field: ObservationField) -> bool:
        return bool(field.path) and field.path[0] in self.critic_keys

    def by_field(self, inputs: Arrays) -> Arrays:
        """Split whichever policy inputs are given into a view of each field."""
        fields = {key: array for key, array in inputs.items() if key == MASK_KEY}
        for group in self.groups:
            fields |= group.split(inputs[group.key]) if group.key in inputs else {}
        return fields

    def by_group(self, fields: Arrays) -> Arrays:
        """Join fields into policy inputs. A group that lacks one of its fields is left out."""
        inputs = {group.key: group.join(fields) for group in self.groups if group.columns.keys() <= fields.keys()}
        return inputs | {key: array for key, array in fields.items() if key == MASK_KEY}

    @cached_property
    def masks(self) -> MaskReader | None:
        has_mask = self.observations.has_mask or self.mask_in_info
        return MaskReader(self.actions) if has_mask and self.actions.choices else None

    @cached_property
    def kinds(self) -> tuple["EnvSpec", ...]:
        """One single-agent spec per kind of agent. A model is built for one of these."""
        return (replace(self, num_agents=1, agents=(), other_kinds=()), *self.other_kinds) if self.agents else (self,)

    @property
    def agent_kinds(self) -> list[int]:
        """The kind at each agent index. It is [0] for a single env, and for a vector of them."""
        return [agent.kind for agent in self.agents] or [0]

    @property
    def games(self) -> int:
        """The number of independent games in one env: the size of a vector env, and otherwise 1."""
        return self.num_agents // len(self.agent_kinds)

    @property
    def is_simulator(self) -> bool:
        return self.tensor_device is not None

    @property
    def fills_its_device(self) -> bool:
        """Whether it is a simulator of which a run needs only one. That leaves out one of a single copy on a CPU."""
        return self.is_simulator and (self.num_agents > 1 or self.tensor_device != "cpu")

    @property
    def can_stay_on_device(self) -> bool:
        """Whether it is such a simulator, and the host need not check or convert any value in a step."""
        is_numeric = not any(isinstance(leaf, spaces.Text | spaces.OneOf) for _, leaf in leaves(self.action_space))
        is_plain = all(type(field) in (ObservationField, ImageField) for field in self.observations.fields)
        return self.fills_its_device and is_numeric and is_plain and not self.masks

    @property
    def has_images(self) -> bool:
        return any(kind.observations.has_images for kind in self.kinds)

    @property
    def has_box_actions(self) -> bool:
        return any(part.continuous for kind in self.kinds for part in kind.actions.parts)

    @property
    def action_columns(self) -> int:
        """The length of an action row that fits every kind of agent."""
        return max(kind.actions.columns for kind in self.kinds)

    @cached_property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each policy input: the groups of fields, and any action mask.

        Each further kind of agent adds its own keys, which agents of other kinds leave unused.
        """
        inputs = {group.key: (group.shape, group.dtype) for group in self.groups}
        for kind, other in enumerate(self.other_kinds, 1):
            inputs |= {_key_of(kind, key): form for key, form in other.inputs.items()}
        return inputs | ({MASK_KEY: ((self.masks.size,), np.dtype(bool))} if self.masks else {})

    def inputs_of(self, kind: int, arrays: Mapping[str, Value]) -> dict[str, Value]:
        """Select the arrays of one kind of agent, under the keys that its model uses."""
        return {key: arrays[_key_of(kind, key)] for key in self.kinds[kind].inputs}

    def non_finite_field(self, key: str, rows: np.ndarray) -> str:
        """Name the first field that holds NaN or infinity in some rows of the policy input `key`."""
        groups = {_key_of(kind, group.key): group for kind, spec in enumerate(self.kinds) for group in spec.groups}
        return next(name for name, values in groups[key].split(rows).items() if not np.isfinite(values).all())

    def random_actions(self, random: np.random.Generator, inputs: Arrays, steps: int = 1) -> np.ndarray:
        """Draw random allowed actions, [steps * agents, action columns]. `inputs` must cover a whole number of envs.

        With masks, there can be only one step.
        """
        count = steps * len(next(iter(inputs.values())))
        if not self.other_kinds:
            return self.actions.sample(random, inputs.get(MASK_KEY), count)
        rows = np.zeros((count, self.action_columns), np.float32)
        kinds = np.resize(self.agent_kinds, count)
        for kind, spec in enumerate(self.kinds):
            drawn = spec.actions.sample(random, self.inputs_of(kind, inputs).get(MASK_KEY), count)
            rows[kinds == kind, : spec.actions.columns] = drawn[kinds == kind]
        return rows

    def allocate(self, *leading: int, device: Device = None) -> Arrays:
        """Return a zeroed array, [*leading, ...], for each policy input."""
        return {key: zeros((*leading, *shape), dtype, device) for key, (shape, dtype) in self.inputs.items()}

    def read(
        self,
        observation: Any,
        info: Mapping[str, Any],
        leading: tuple[int, ...] = (),
        acts: np.ndarray | bool = True,
        source: str = "",
    ) -> Arrays:
        """Convert an observation and its info to policy inputs, each [*leading, ...].

        `acts` is false for an episode's final observation, whose mask may allow nothing. With a `source`, which says
        where the observation came from, its values are checked too.
        """
        inputs = {}
        for group in self.observed_groups:
            inputs[group.key] = group.read(observation, leading, source)
        if self.masks:
            mask = (observation if self.observations.has_mask else info).get(MASK_KEY)
            inputs[MASK_KEY] = self.masks.read(mask, leading, acts & info.get(f"_{MASK_KEY}", True))
        return inputs

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "EnvSpec":
        observation = from_plain(plain["observation"])
        action = from_plain(plain["action"])
        grid_keys = tuple(plain.get("grid_keys", ()))
        names = tuple(map(str, plain.get("action_names", ())))
        return cls(
            observation, action, plain["frameskip"], plain["mask_in_info"], grid_keys=grid_keys, action_names=names
        )

    def to_plain(self) -> dict[str, Any]:
        """Describe the spaces and frameskip as plain values, for a checkpoint."""
        both = {"observation": to_plain(self.observation_space), "action": to_plain(self.action_space)}
        plain = both | {"frameskip": self.frameskip, "mask_in_info": self.mask_in_info, "grid_keys": self.grid_keys}
        return plain | ({"action_names": self.action_names} if self.action_names else {})

    def with_grids(self, keys: tuple[str, ...]) -> "EnvSpec":
        """Return the spec with these fields read as codes, by every kind of agent."""
        return replace(self, grid_keys=keys, other_kinds=tuple(kind.with_grids(keys) for kind in self.other_kinds))

    def for_model(self, config: ModelConfig) -> "EnvSpec":
        """Return the spec with observations read, and actions decoded, as this model's flags say."""
        others = tuple(kind.for_model(config) for kind in self.other_kinds)
        spec = replace(self, rescale_actions=config.rescale_actions, squash_actions=config.squash_actions)
        spec = replace(spec, grid_keys=config.grid_keys, other_kinds=others).grouped_for(config)
        return spec.with_last_step(config.use_last_action, config.use_last_reward)

    def grouped_for(self, config: ModelConfig) -> "EnvSpec":
        """Return the spec with one kind of agent's fields grouped as this model needs."""
        keys = config.critic_obs_keys, config.normalize_input_keys or ()
        is_same = keys == (self.critic_keys, self.normalized_keys)
        return self if is_same else replace(self, critic_keys=keys[0], normalized_keys=keys[1])

    def with_last_step(self, action: bool, reward: bool) -> "EnvSpec":
        """Return the spec in which every kind of agent reads its last action, its last reward, both or neither."""
        others = tuple(kind.with_last_step(action, reward) for kind in self.other_kinds)
        return replace(self, reads_last_action=action, reads_last_reward=reward, other_kinds=others)

    def without_keys(self, keys: Collection[str]) -> "EnvSpec":
        """Return the spec of an env that does not observe these keys."""
        parts = [(key, part) for key, part in parts_by_key(self.observation_space).items() if key not in keys]
        return replace(self, observation_space=spaces.Dict(parts)) if parts and keys else self

    def with_keys_of(self, other: "EnvSpec", keys: Collection[str]) -> "EnvSpec":
        """Return the spec of an env that also observes those of these keys that `other` has, as `other` does."""
        present = parts_by_key(self.observation_space)
        added = {key: part for key, part in parts_by_key(other.observation_space).items() if key in keys}
        return (
            replace(self, observation_space=spaces.Dict(list((added | present).items()))) if present and added else self
        )

    def fits(self, other: "EnvSpec") -> bool:
        """Return whether a model built for one spec works on the other."""
        mine, theirs = ([(field.key, field.shape) for field in spec.observations.fields] for spec in (self, other))
        return mine == theirs and self.actions.parts == other.actions.parts

    def names_actions_alike(self, other: "EnvSpec") -> bool:
        """Return whether two envs give their actions the same names, as far as both name them."""
        return not (self.action_names and other.action_names) or self.action_names == other.action_names

    def __str__(self) -> str:
        return " ".join(f"observations {self.observation_space}, actions {self.action_space}".split())


def _key_of(kind: int, key: str) -> str:
    return f"{key} of kind {kind}" if kind else key


def check_meanings(trained: EnvSpec, now: EnvSpec) -> None:
    """Raise if Dict keys have changed order or actions their names since training. Warn of any other difference."""
    for then, here in zip(_positional_parts(trained), _positional_parts(now), strict=False):
        before = _names(then)
        after = _names(here)
        if any(name in after and after.index(name) != place for place, name in enumerate(before)):
            raise UsageError(
                f"The agent learned a Dict's keys in the order {', '.join(before)}, and this env has "
                f"{', '.join(after)}. Give gymnasium.spaces.Dict a list of (key, space) pairs in the agent's order."
            )
    if not trained.names_actions_alike(now):
        raise UsageError(
            f"The agent learned the actions {' '.join(trained.action_names):.200}, and this env has "
            f"{' '.join(now.action_names):.200}. Use its own env, or carry it over to this one with --warm_start."
        )
    for role in ("observation_space", "action_space"):
        if not _mean_the_same(then := getattr(trained, role), here := getattr(now, role)):
            log.warning(
                "The agent was trained with the %s %s, and this env has %s, so the same numbers may mean other things.",
                *(" ".join(str(each).split())[:200] for each in (role, then, here)),
            )


def _mean_the_same(then: spaces.Space, here: spaces.Space) -> bool:
    """Compare two spaces, but for the precision of their floats."""
    if isinstance(then, spaces.Box) and isinstance(here, spaces.Box) and then.low.dtype.kind == here.low.dtype.kind:
        return then.shape == here.shape and np.allclose([then.low, then.high], [here.low, here.high], atol=0)
    return then == here


def _positional_parts(spec: EnvSpec) -> Iterator[spaces.Space]:
    """Yield the spaces that are read by position. Observations are read by name, except inside a OneOf."""
    yield spec.action_space
    yield from (field.space for field in spec.observations.fields if isinstance(field.space, spaces.OneOf))


def _names(space: spaces.Space, within: Path = ()) -> list[str]:
    names = []
    for path, leaf in leaves(space, within):
        names += (
            _names(spaces.Tuple(leaf.spaces), path) if isinstance(leaf, spaces.OneOf) else ["/".join(map(str, path))]
        )
    return names
