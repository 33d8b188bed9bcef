"""The start-up check of an env: take a few steps, read its spaces, and report its faults before training begins."""

import contextlib
import dataclasses
import itertools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sf_core.config.sections import ModelConfig
from sf_core.envs.adapters import StepOutputs, UnexpectedMask, as_reward, batch_size_of, holder_of
from sf_core.envs.arrays import as_array, to_numpy
from sf_core.envs.batch import EnvBatch, EnvFactory
from sf_core.envs.calls import EnvCalls
from sf_core.envs.family import EnvContext, building, env_context
from sf_core.envs.games import Game, MultiAgentAdapter, as_game, is_game
from sf_core.envs.gymnasium_envs import UNLIKE_SINGLE
from sf_core.envs.infos import gathered, is_list_of_infos
from sf_core.envs.signature import hash_of_code, signature_of
from sf_core.envs.simulators import build_env, close_env, takes_seed
from sf_core.envs.spaces import MASK_KEY, ObservationKeys, as_gymnasium, check_fixed_size, from_plain, to_plain
from sf_core.envs.spec import AgentSpec, EnvSpec
from sf_core.envs.wrappers import is_pettingzoo, layers_of
from sf_core.errors import EnvFault, UsageError

log = logging.getLogger(__name__)

SPACES = ("observation_space", "action_space")
# These wrappers would raise on a faulty env before we could give a clearer message.
ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
DEFAULT_MODEL = ModelConfig()
MASK_SEARCH_STEPS = 64
MASK_SEARCH_SECONDS = 0.5
TEXT_EPISODES = 32


def probe_env(
    make_env: EnvFactory, model: ModelConfig = DEFAULT_MODEL, device: str = "cpu", counts_copies: bool = False
) -> EnvSpec:
    """Build an env, play a few steps, close it and return its spec. Raises UsageError if the env is faulty.

    With `counts_copies`, it also finds out whether a second env can exist beside the first, unless it is a simulator.
    """
    keys = ObservationKeys.of(model)
    context = EnvContext(device=device, probing=True)
    with building(context):
        env = build_env(make_env)
    if isinstance(env, type):
        raise UsageError(f"The env's factory returned the class {env.__name__}, not an env. Call it: {env.__name__}().")
    is_simulator = False
    try:
        signature = signature_of(env)
        bare = env
        while type(bare) in ADDED_BY_MAKE:
            bare = bare.env
        _require_methods(bare)
        with building(context):  # Some envs start their simulator only at the first reset.
            spec = _try_a_turn(as_game(bare), keys) if is_game(bare) else _try_a_step(bare, _read_spaces(bare, keys))
            spec = dataclasses.replace(
                _with_mask(spec, spec.mask_in_info or _gives_a_mask_later(env, spec)),
                reward_shaping=_default_shaping(env),
                action_names=_action_names(env, spec),
                signature=signature,
                uses_mujoco=_uses_mujoco(env),
                code_hash=hash_of_code(*map(type, layers_of(env))),
                varying_text_keys=(_varying_text_in_game if spec.agents else _varying_text)(env, keys),
            )
        is_simulator = spec.is_simulator
        if counts_copies and not is_simulator:
            spec = _with_second_copy_tried(make_env, spec, device)
    except EnvFault as fault:
        raise UsageError(str(fault)) from None
    finally:
        close_env(env, is_simulator)
    return spec.for_model(model)


def _gives_a_mask_later(env: Any, spec: EnvSpec) -> bool:
    """Play at random for a moment, and return whether a mask appears. One that comes later still ends the run."""
    if all(kind.masks or not kind.actions.choices for kind in spec.kinds):
        return False
    batch = EnvBatch(spec, 1)
    random = np.random.default_rng(0)
    deadline = time.monotonic() + MASK_SEARCH_SECONDS
    try:
        batch.add(lambda: env, env_context())
        for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, range(MASK_SEARCH_STEPS)):
            batch.step(spec.random_actions(random, batch.first.obs), batch.first)
    except (Exception, SystemExit) as error:  # Training recovers from any other fault, or reports it.
        return isinstance(error, UnexpectedMask)
    return False


def _varying_text(env: Any, keys: ObservationKeys) -> tuple[str, ...]:
    """Return the keys of text that the model does not read, and that differs between episodes or their first steps."""
    space: Any = getattr(env, "single_observation_space", None) or getattr(env, "observation_space", None)
    seen: dict[str, set[str]] = {key: set() for key in keys.ignored_in(space)}
    for seed in range(TEXT_EPISODES if seen else 0):
        env.action_space.seed(seed)
        for observation, *_ in (env.reset(seed=seed), env.step(env.action_space.sample())):
            for key, texts in seen.items():
                texts.update(map(str, np.ravel(observation[key])))
    return tuple(key for key, texts in seen.items() if len(texts) > 1)


def _varying_text_in_game(env: Any, keys: ObservationKeys) -> tuple[str, ...]:
    """Do the same for the first observations of a game. Text that only differs from agent to agent does not count."""
    game = as_game(env)
    ignored = [keys.ignored_in(game.space("observation_space", agent)) for agent in game.agents]
    seen: dict[tuple[int, str], set[str]] = defaultdict(set)
    for seed in range(TEXT_EPISODES if any(ignored) else 0):
        for agent_index, (observation, _) in game.reset(seed).items():
            for key in ignored[agent_index]:
                seen[agent_index, key].add(str(observation[key]))
    return tuple(dict.fromkeys(key for (_, key), texts in seen.items() if len(texts) > 1))


def check_text_is_constant(spec: EnvSpec) -> None:
    """Refuse to train a new agent that would be blind to text that varies, such as a mission."""
    if spec.varying_text_keys:
        raise UsageError(
            f"Observation {spec.varying_text_keys[0]!r} is text that varies, and the agent cannot read it. Turn it "
            "into numbers with a wrapper, or name the other keys in --obs_keys to train without it."
        )


def _uses_mujoco(env: Any) -> bool:
    held = (value for layer in layers_of(env) for value in vars(layer).values())
    return any(type(value).__module__.startswith(("mujoco", "dm_control")) for value in held)


def _with_second_copy_tried(make_env: EnvFactory, spec: EnvSpec, device: str) -> EnvSpec:
    signatures = []

    def make_second() -> Any:
        signatures.append(signature_of(env := make_env()))
        return env

    with contextlib.closing(EnvBatch(spec, 1)) as batch:
        try:
            batch.add(make_second, EnvContext(slot_index=1, env_index=1, device=device, probing=True))
        except UsageError:
            raise
        except Exception as error:
            log.info("A second copy of the env cannot be built beside the first (%r), so only one is used.", error)
            return dataclasses.replace(spec, has_one_copy=True)
        with contextlib.suppress(Exception):  # A simulator that is closed before it has answered may not hear it.
            batch.step(spec.random_actions(np.random.default_rng(0), batch.first.obs), batch.first)
    return dataclasses.replace(spec, copies_differ=signatures != [spec.signature])


def _require_methods(env: Any) -> None:
    if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
        raise EnvFault(f"The env's factory returned {env!r:.100}, which has no reset and step. Return a Gymnasium env.")
    if takes_seed(env):
        return
    if hasattr(env, "step_async"):
        raise EnvFault("The env is a VecEnv of Stable-Baselines3. Return one plain env: each worker makes several.")
    raise EnvFault("The env's reset takes no seed. Define it as reset(self, *, seed=None, options=None).")


def _read_spaces(env: Any, keys: ObservationKeys) -> EnvSpec:
    size = batch_size_of(env)
    found = []
    for name in SPACES:
        holders = (env, getattr(env, "unwrapped", env)) if size else ()
        singles = (getattr(holder, f"single_{name}") for holder in holders if hasattr(holder, f"single_{name}"))
        space = next(singles, getattr(env, name, None))
        converted = as_gymnasium(space) if size else None
        found.append(_checked_space(name, space if converted is None else converted, keys))
    spec = _spec_of(env, found)
    return dataclasses.replace(spec, num_agents=size, can_draw=False) if size else spec


def _checked_space(name: str, space: Any, keys: ObservationKeys) -> spaces.Space:
    if not isinstance(space, spaces.Space):
        kind = f"{type(space).__module__}.{type(space).__name__}"
        raise EnvFault(
            f"The env's {name} is {'missing' if space is None else f'a {kind}'}. Set it from gymnasium.spaces."
        )
    if name == "observation_space":
        space = keys.select(space)
    check_fixed_size(space, name.partition("_")[0].title())
    return from_plain(to_plain(space))  # This is the space as a checkpoint will hold it, free of the user's classes.


def _spec_of(env: Any, both: Sequence[spaces.Space]) -> EnvSpec:
    metadata = getattr(env, "metadata", None) or {}
    can_draw = bool({"rgb_array", "rgb_array_list"} & set(metadata.get("render_modes") or ()))
    unlike_single = metadata.get(UNLIKE_SINGLE, False)
    return EnvSpec(both[0], both[1], metadata.get("frameskip", 1), can_draw=can_draw, unlike_single=unlike_single)


def _default_shaping(env: Any) -> Any:
    env = holder_of("get_default_reward_shaping", env)
    # The env may have none, or none that JSON holds.
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
        return json.loads(json.dumps(env.get_default_reward_shaping()))


def _action_names(env: Any, spec: EnvSpec) -> tuple[str, ...]:
    """Return what `get_action_meanings`, the convention of ALE, says of each option, unless it does not fit them."""
    names: Any = getattr(holder_of("get_action_meanings", env), "get_action_meanings", tuple)()
    fits = isinstance(names, list | tuple) and len(names) == sum(spec.actions.choices)
    return tuple(map(str, names)) if fits else ()


def _try_a_turn(game: Game, keys: ObservationKeys) -> EnvSpec:
    if not game.agents:
        raise EnvFault("The env has no agents. List them in possible_agents.")
    if is_pettingzoo(game.env) and getattr(getattr(game.env, "unwrapped", game.env), "num_envs", 1) > 1:
        raise EnvFault(
            "The env is a batch of games with several agents each. Join its agents into one, as Isaac Lab's "
            "multi_agent_to_single_agent does."
        )
    waiting = game.reset(0)
    pairs = [[_checked_space(name, game.space(name, agent), keys) for name in SPACES] for agent in game.agents]
    distinct = [pair for agent_index, pair in enumerate(pairs) if pairs.index(pair) == agent_index]
    gives_masks = any(MASK_KEY in info for _, info in waiting.values())
    first, *others = (_with_mask(_spec_of(game.env, pair), gives_masks) for pair in distinct)
    agents = tuple(AgentSpec(str(agent), distinct.index(pair)) for agent, pair in zip(game.agents, pairs, strict=True))
    spec = dataclasses.replace(first, num_agents=len(agents), agents=agents, other_kinds=tuple(others))
    notes = set()
    for agent_index, (observation, _) in waiting.items():
        notes |= _check_observation(spec.kinds[agents[agent_index].kind], observation, (), "from reset")
    for note in sorted(notes):
        log.warning(note)
    adapter = MultiAgentAdapter(game, spec, 0)
    out = StepOutputs.allocate(spec, spec.num_agents)
    adapter.reset(0, out)
    with contextlib.suppress(UnexpectedMask):
        adapter.step(spec.random_actions(np.random.default_rng(0), out.obs), out, [])
    return spec


def _with_mask(spec: EnvSpec, in_info: bool) -> EnvSpec:
    others = tuple(_with_mask(kind, in_info) for kind in spec.other_kinds) if in_info else spec.other_kinds
    in_info = in_info and not spec.observations.has_mask and bool(spec.actions.choices)
    return dataclasses.replace(spec, mask_in_info=in_info, other_kinds=others)


def _try_a_step(env: Any, spec: EnvSpec) -> EnvSpec:
    calls = EnvCalls(env, bool(spec.actions.choices) and not spec.observations.has_mask)
    leading = () if batch_size_of(env) is None else (spec.num_agents,)
    result = _with_one_info(calls.first_reset(0), leading)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise EnvFault("The env's reset must return (observation, info), with a dict as info. Return `obs, {}`.")
    observation, info = result
    spec = _with_mask(spec, MASK_KEY in info)
    notes = _check_observation(spec, observation, leading, "from reset")
    grid_keys = tuple(field.key for field in spec.observations.fields if field.looks_like_grid(observation))

    allowed = spec.read(observation, info, leading).get(MASK_KEY)
    rows = spec.actions.sample(np.random.default_rng(0), allowed, spec.num_agents)
    result = calls.step(spec.actions.decode(rows) if leading else next(iter(spec.actions.decode_each(rows))))
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        old = " Split the old `done` into terminated and truncated." if count == 4 else ""
        raise EnvFault(
            f"The env's step returns {count} value{'' if count == 1 else 's'}, and must return 5: "
            f"observation, reward, terminated, truncated, info.{old}"
        )
    observation, reward, terminated, truncated, info = _with_one_info(result, leading)
    notes |= _check_observation(spec, observation, leading, "from step")
    _check_numbers("reward", reward if leading else as_reward(reward), leading, "a float")
    _check_numbers("terminated", terminated, leading, "a bool")
    _check_numbers("truncated", truncated, leading, "a bool")
    if not isinstance(info, Mapping):
        raise EnvFault(f"The env's step gives {info!r} as its info. Return a dict, even an empty one.")
    if (spec.observations.has_mask or MASK_KEY in info) and not spec.actions.choices:
        notes.add("The env's action_mask is ignored, because no action is discrete. Rename it to have it observed.")
    for note in sorted(notes):
        log.warning(note)
    spec = dataclasses.replace(spec, likely_grid_keys=grid_keys)
    if not (leading and calls.tensor_device):
        return spec
    # A simulator is not built again to be watched, so it must draw as it is.
    can_draw = getattr(env, "render_mode", None) == "rgb_array"
    return dataclasses.replace(spec, tensor_device=calls.tensor_device, can_draw=can_draw)


def _with_one_info(result: Any, leading: tuple[int, ...]) -> Any:
    has_several = leading and isinstance(result, tuple | list) and result and is_list_of_infos(result[-1])
    return (*result[:-1], gathered(result[-1])) if has_several else result


def _check_observation(spec: EnvSpec, observation: Any, leading: tuple[int, ...], source: str) -> set[str]:
    """Raise EnvFault if an observation does not fit its space, and return warnings about harmless mismatches."""
    notes = set()
    for field in spec.observations.fields:
        given = field.find(observation)
        field.checked(given, leading, source, strict=True)
        field.read(observation, leading)
        if isinstance(field.space, spaces.Box) and isinstance(given, np.ndarray) and given.dtype != field.space.dtype:
            notes.add(
                f"Observation {field.key!r} has dtype {given.dtype}, but its space says {field.space.dtype}. "
                f"It is converted. {field.how_to_convert}"
            )
    return notes


def _check_numbers(name: str, value: Any, leading: tuple[int, ...], expected: str) -> None:
    array = as_array(to_numpy(value))
    shapes = (leading, (*leading, 1))
    if array.dtype.kind not in "biuf" or array.shape not in shapes or not np.isfinite(array).all():
        each = f" for each of its {leading[0]} slots" if leading else ""
        raise EnvFault(f"The env's step gives {value!r:.60} as {name}. Return {expected}{each}.")
