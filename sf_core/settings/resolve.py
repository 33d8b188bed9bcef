"""How each flag gets its value: `resolve` is a pure function of six layers, and nothing else decides one."""

import enum
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sf_core.config.algorithm import AlgorithmSpec, EnvTraits, Values
from sf_core.config.flags import Flag, build_section, check_known_flags
from sf_core.config.sections import Config, RewardConfig
from sf_core.envs.family import EnvFamily
from sf_core.envs.spaces import privileged_keys
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.settings.algorithms import ALGORITHM_SECTIONS, algorithm_in, training_flags

JOINING_LAYERS = (256,)


class Layer(enum.IntEnum):
    """Where a value comes from. A higher layer wins over a lower one."""

    DEFAULT = 1  # The flag's own default.
    ALGORITHM = 2  # The algorithm's default.
    RECIPE = 3  # The env family's or its preset's value, or else the one for the env's traits.
    STORED = 4  # The run that is resumed, or that a warm start begins from.
    FILE = 5  # The config file.
    TYPED = 6  # The command line, or a function's keywords.


@dataclass(frozen=True)
class ProbedEnv:
    """What is known once the env and the user's model have been tried."""

    spec: EnvSpec
    has_custom_parts: bool = False
    acts_with_custom_parts: bool = False
    has_custom_encoder: bool = False  # A custom model has one too.
    has_memory: bool | None = None  # A custom core or model decides this. Otherwise --use_rnn does.
    num_envs: int = 1  # These are the envs that each policy learns from.


@dataclass(frozen=True)
class Sources:
    """All that a config is resolved from.

    Attributes:
        env: The env's name.
        family: Its family.
        typed: The flags of the command line, or the keywords of a function.
        file: The flags of the config file.
        stored: What an earlier run passes on, or None for a new agent.
        command_defaults: Defaults of the command itself, which come first in the recipe.
        probed: None in the first pass, which resolves what is needed to build the env. The second is final.
    """

    env: str
    family: EnvFamily
    typed: Values = field(default_factory=dict)
    file: Values = field(default_factory=dict)
    stored: Values | None = None
    command_defaults: Values = field(default_factory=dict)
    probed: ProbedEnv | None = None


class Change(NamedTuple):
    """A flag whose value differs from the stored run's."""

    flag: Flag
    old: Any
    new: Any


@dataclass(frozen=True)
class Resolved:
    """A config, with its algorithm and what each layer said."""

    config: Config
    algorithm: AlgorithmSpec
    flags: Mapping[str, Flag]
    layers: Mapping[Layer, Values]

    def origin(self, name: str) -> Layer:
        """Return the layer that set a flag."""
        return max(layer for layer, values in self.layers.items() if name in values)

    def values_up_to(self, highest: Layer, name: str) -> list[Any]:
        """List what the layers up to `highest` say of a flag. The last value wins."""
        return [self.layers[layer][name] for layer in Layer if layer <= highest and name in self.layers[layer]]

    def default(self, name: str) -> Any:
        """Return the value that a flag has unless it is stored or given."""
        return self.values_up_to(Layer.RECIPE, name)[-1]

    @property
    def given(self) -> list[str]:
        """The names of the flags that the user gave, by typing them or in the config file."""
        return list({**self.layers[Layer.FILE], **self.layers[Layer.TYPED]})

    def changes(self) -> dict[str, Change]:
        """Return the given flags whose values differ from the stored run's."""
        values = self.config.flat()
        return {
            name: Change(self.flags[name], old, values[name])
            for name, old in self.layers[Layer.STORED].items()
            if self.origin(name) > Layer.STORED and values[name] != old
        }


def resolve(sources: Sources) -> Resolved:
    """Give every flag its value, or raise UsageError. A recipe reads values, and never which layer they came from."""
    flags = training_flags(sources.family.options)
    check_known_flags([*sources.file, *sources.typed], flags)

    def parsed(values: Values) -> dict[str, Any]:
        return {name: flags[name].parse(value) for name, value in values.items() if name in flags}

    layers: dict[Layer, dict[str, Any]] = {
        Layer.TYPED: parsed(sources.typed),
        Layer.FILE: parsed(sources.file),
        Layer.STORED: parsed(sources.stored or {}),
        Layer.RECIPE: {},
        Layer.ALGORITHM: {},
        Layer.DEFAULT: {name: each.default for name, each in flags.items()},
    }
    values = ChainMap(*layers.values())
    explicit = ChainMap(layers[Layer.TYPED], layers[Layer.FILE], layers[Layer.STORED])
    tuned = _family_defaults(sources, explicit)
    algorithm = algorithm_in({**tuned, **explicit})
    layers[Layer.ALGORITHM].update(algorithm.defaults)
    for chosen in _recipe(sources, algorithm, tuned, values):
        for name, value in parsed(chosen).items():
            layers[Layer.RECIPE].setdefault(name, value)

    has_memory = _has_memory(sources, values)
    final = {**values, **algorithm.derived(values), "algo": algorithm.name}
    if final["recurrence"] == -1:
        final["recurrence"] = final["rollout"] if has_memory else 1
    config = Config.build(final, ALGORITHM_SECTIONS, sources.family.options)
    algorithm.check(config)
    if has_memory and config.batch.recurrence == 1:
        raise UsageError("An RNN cannot learn to remember with a recurrence of 1. Raise --recurrence and --rollout.")
    for name in ("use_last_action", "use_last_reward"):
        # A custom core or model is known to have memory only once it has been tried.
        if final[name] and not has_memory and sources.probed and sources.stored is None:
            raise UsageError(f"--{name} is for a model with memory. Add --use_rnn, or leave it out.")
    return Resolved(config, algorithm, flags, layers)


def _has_memory(sources: Sources, values: Values) -> bool:
    of_custom_parts = sources.probed.has_memory if sources.probed else None
    return bool(values["use_rnn"] if of_custom_parts is None else of_custom_parts)


def _family_defaults(sources: Sources, explicit: Values) -> Values:
    """Return the values that the env's family was tuned to, under the run's preset."""
    family = sources.family
    preset = explicit.get("preset", "")
    # A stored run holds what its preset set, so it opens even if its family has that preset no more.
    if preset not in family.preset_names and preset == (sources.stored or {}).get("preset"):
        preset = ""
    return family.defaults_under(preset, sources.env, build_section(family.options, explicit))


def _recipe(sources: Sources, algorithm: AlgorithmSpec, tuned: Values, values: Values) -> Iterator[Values]:
    """Yield the recipe's choices. The first for a flag stands, and is among `values` from then on."""

    def left_open(chosen: Values) -> Values:
        """Drop what the algorithm has a default for, from choices that were not made for it."""
        return {name: value for name, value in chosen.items() if name not in algorithm.defaults}

    yield {"env": sources.env, **sources.command_defaults}
    if algorithm_in(tuned) is not algorithm:
        tuned = left_open(tuned)
    # A family's schedule of the discount would lead away from any other discount than its own.
    if "gamma" in tuned:
        yield {"gamma": tuned["gamma"]}
    if values["gamma"] != tuned.get("gamma", RewardConfig.gamma):
        yield {"final_gamma": None}
    yield tuned

    if not (probed := sources.probed):
        return
    spec = probed.spec
    is_untuned = sources.stored is None and not (values["preset"] or sources.family.defaults)
    # The user's modules were written for an image.
    if is_untuned and not probed.has_custom_parts:
        yield left_open({"grid_keys": spec.likely_grid_keys})
    if sources.stored is None:
        yield {"critic_obs_keys": privileged_keys(spec.observation_space)}
    spec = spec.with_grids(values["grid_keys"])
    if sources.stored is None and not probed.has_custom_encoder:
        of_actors = [kind.without_keys(values["critic_obs_keys"]) for kind in spec.kinds]
        yield _model_layout(of_actors, _has_memory(sources, values))
    if spec.has_one_copy:
        yield {"num_workers": 1, "num_envs_per_worker": 1}
    if spec.is_simulator:  # A process may be unable to build a second.
        yield {"num_envs_per_worker": 1, "num_workers": 1 if spec.fills_its_device else None}
    # The scores of evaluation do not trail the policy, so early ones are sound.
    if values["eval_every_env_steps"]:
        yield {"save_best_after": 0}
    # A Gaussian's noise only explores, but a discrete policy may need chance to act well.
    if not any(kind.actions.choices for kind in spec.kinds):
        yield {"eval_deterministic": True}

    traits = EnvTraits(
        has_images=spec.has_images,
        num_agents=spec.num_agents,
        num_envs=probed.num_envs,
        is_multi_agent=bool(spec.agents),
        input_size=sum(math.prod(each.shape) for each in spec.observations.fields),
        action_size=spec.actions.columns,
        has_custom_model=probed.acts_with_custom_parts,
        is_untuned=is_untuned,
    )
    yield from algorithm.recipe(values, traits)


def _model_layout(kinds: list[EnvSpec], has_memory: bool) -> Values:
    """Return the choices that let the built-in model relate all that its actor sees, and all that it did."""
    with_images = [kind for kind in kinds if kind.has_images]
    if has_memory:
        return {"use_last_action": not with_images}
    # A linear head could only add up what each encoder says, and so could not compare an image with a goal.
    is_joined = any(len(kind.observations.fields) > 1 for kind in with_images)
    return {"decoder_mlp_layers": JOINING_LAYERS} if is_joined else {}
