"""An env's wrappers: applying those that are named, and making those of other libraries mean the same here.

Methods are replaced on the wrappers themselves, because a new layer between two would hide one from the other.

Where wrappers change the rewards, the env's own score is kept beside them. The return of an inner layer goes
into the last info of each episode, under `OWN_RETURN`.
"""

import ast
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from sf_core.envs.arrays import library_of, may_have_any
from sf_core.envs.infos import OWN_RETURN
from sf_core.envs.simulators import make_conforming
from sf_core.errors import UsageError, did_you_mean

# The attributes in which wrappers keep the env that they wrap.
INNER = ("env", "venv", "vec_env", "par_env", "aec_env", "envs", "vec_envs")

# By the flag that does their job: the wrappers that standardise, and those that commonly clip the result.
NORMALIZERS: dict[str, tuple[type, ...]] = {
    "normalize_input": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "normalize_returns": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
TRANSFORMS: dict[str, tuple[type, ...]] = {
    "normalize_input": (wrappers.TransformObservation, wrappers.vector.TransformObservation),
    "normalize_returns": (
        *(wrappers.TransformReward, wrappers.vector.TransformReward),
        *(wrappers.ClipReward, wrappers.vector.ClipReward),
    ),
}
RECORD_SCORES = ("RecordEpisodeStatistics", "Monitor")  # By convention, these wrappers see the env's own rewards.

_FORM = re.compile(r"\s*(?:(?P<module>\w+(?:\.\w+)*)[:.])?(?P<name>\w+)\s*(?P<call>\(.*\))?\s*", re.DOTALL)


def layers_of(env: Any, every_copy: bool = False) -> list[Any]:
    """List the env and everything that it wraps. Of a vector env's copies, by default only the first is followed."""
    return list(_layers(env, None if every_copy else 1, set()))


def _layers(held: Any, copies: int | None, seen: set[int]) -> Iterator[Any]:
    for env in held[:copies] if isinstance(held, list | tuple) else [held]:
        if hasattr(env, "__dict__") and id(env) not in seen:
            seen.add(id(env))
            yield env
            for name in INNER:
                yield from _layers(vars(env).get(name), copies, seen)


def chain_of(env: Any) -> list[Any]:
    """List Gymnasium's wrappers from the outside in, and then the env or vector env that they wrap."""
    chain = [env]
    while isinstance(chain[-1], gym.Wrapper | VectorWrapper):
        chain.append(chain[-1].env)
    return chain


def adapted(env: Any, normalizing_flags: Collection[str] | None, boundary: Any = None) -> Any:
    """Have an env report its own return beside any rewards that its wrappers change, and turn off their normalisers.

    `normalizing_flags` are those of NORMALIZERS that are on, or None to keep the wrappers' statistics running.
    Every wrapper outside the layer `boundary` counts as one for learning.
    """
    chain = chain_of(env)
    chain[-1] = _with_adapted_copies(chain[-1], normalizing_flags)
    if len(chain) > 1:
        chain[-2].env = chain[-1]
    if normalizing_flags is not None:
        _turn_off_normalizers(chain, normalizing_flags)

    layers = list(itertools.takewhile(is_pettingzoo, layers_of(env))) or chain
    inner = [
        layer
        for depth, (wrapper, layer) in enumerate(itertools.pairwise(layers))
        if _changes_rewards(wrapper) or layer is boundary or (depth and type(wrapper).__name__ in RECORD_SCORES)
    ]
    if inner:
        report_own_returns(layers[0], inner[-1])
    return chain[0]


def _changes_rewards(wrapper: Any) -> bool:
    """Judge by the class, or by its name, since PettingZoo and SuperSuit have no base class for such wrappers."""
    return isinstance(wrapper, gym.RewardWrapper | VectorRewardWrapper) or "reward" in type(wrapper).__name__.lower()


def _with_adapted_copies(env: Any, normalizing_flags: Collection[str] | None) -> Any:
    if isinstance(env, AsyncVectorEnv) and _may_need_adapting(env):
        env.close()  # Its copies are in other processes, so they are made again.
        makers = [functools.partial(_make_adapted, make, normalizing_flags) for make in env.env_fns]
        return AsyncVectorEnv(makers, env.shared_memory, env.copy, autoreset_mode=env.autoreset_mode)
    held = vars(env) if isinstance(env, VectorEnv) else {}
    if isinstance(env, SyncVectorEnv):
        env.envs = [adapted(copy, normalizing_flags) for copy in env.envs]
    elif "vec_envs" in held:  # This attribute and the next are SuperSuit's.
        env.vec_envs = [adapted(copy, normalizing_flags) for copy in env.vec_envs]
    elif "par_env" in held:
        env.par_env = adapted(env.par_env, normalizing_flags)
    return env


def _may_need_adapting(env: AsyncVectorEnv) -> bool:
    names = env.call("__str__")[0].lower()
    words = ("reward", "normalize", *map(str.lower, RECORD_SCORES))
    return any(word in names for word in words) or env.call("has_wrapper_attr", "reward")[0]


def _make_adapted(make: Callable[[], Any], normalizing_flags: Collection[str] | None) -> Any:
    return adapted(make(), normalizing_flags)


def _turn_off_normalizers(chain: list[Any], normalizing_flags: Collection[str]) -> None:
    """Make Gymnasium's normalisers pass their values on unchanged, since no checkpoint would hold their statistics.

    One that is frozen already is a fixed function, and stays. Another library's is refused.
    """
    for flag, kinds in NORMALIZERS.items():
        for depth, layer in enumerate(chain):
            if not (isinstance(layer, kinds) and vars(layer)["_update_running_mean"]):
                continue
            if flag not in normalizing_flags:
                raise UsageError(f"No checkpoint would hold {type(layer).__name__}'s statistics. Set --{flag}=True.")
            setattr(layer, "update_running_mean", False)  # noqa: B010
            for statistics in _running_statistics(layer):
                statistics.mean = statistics.mean * 0
                statistics.var = statistics.var * 0 + 1
            for outer in chain[:depth]:
                if type(outer) in TRANSFORMS[flag]:
                    _turn_off_clipping(outer, layer)

    for layer in layers_of(chain[0])[:-1]:
        is_frozen = not (getattr(layer, "update_running_mean", True) and getattr(layer, "training", True))
        if _running_statistics(layer) and not is_frozen:
            raise UsageError(
                f"{type(layer).__name__} keeps running statistics that no checkpoint would hold, so the saved agent "
                "would meet another env. Leave it out: --normalize_input and --normalize_returns do that job."
            )


def _turn_off_clipping(transform: Any, normalizer: Any) -> None:
    """Turn off a transform that only clips standardised values, since it would now clip raw ones."""
    holder = getattr(transform, "wrapper", transform)  # A vector's ClipReward holds the single one.
    shape = transform.observation_space.shape if "Observation" in type(transform).__name__ else ()
    for small in (np.full(shape, -0.9), np.full(shape, 0.9)):
        if np.shape(result := holder.func(small)) != shape or not np.allclose(result, small):
            raise UsageError(
                f"{type(transform).__name__} works on what {type(normalizer).__name__} gives, whose statistics no "
                "checkpoint would hold. Leave both out: --normalize_input and --normalize_returns standardise."
            )
    holder.func = _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _running_statistics(layer: Any) -> list[Any]:
    """List the objects with a mean, a variance and a count that a wrapper holds, as normalisers of any library do."""
    held = [each for value in vars(layer).values() for each in (value.values() if type(value) is dict else [value])]
    objects = (each for each in (layer, *held) if not isinstance(each, type | ModuleType | gym.Env) or each is layer)
    return [
        each
        for each in objects
        if {"mean", "var", "count"} <= {str(name).removeprefix("running_") for name in getattr(each, "__dict__", ())}
    ]


def report_own_returns(outer: Any, inner: Any) -> None:
    """Have the env `outer` report the returns of its layer `inner`."""
    (_AgentReturns if is_pettingzoo(outer) else _Returns)(outer, inner)


def is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents")


class _Returns:
    """Follows a single env, or a batch that gives arrays, tensors or lists."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self._returns: Any = 0.0
        self._inner_step = inner.step
        inner.step = self.inner_step
        self._step = outer.step
        outer.step = self.step
        self._reset = outer.reset
        outer.reset = self.reset

    def inner_step(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._returns = self._returns + _flat(result[1])
        return result

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        chosen = (arguments.get("options") or {}).get("reset_mask")
        self._returns = 0.0 if chosen is None else self._returns * ~np.asarray(chosen)
        return result

    def step(self, action: Any) -> Any:
        *results, terminated, truncated, info = self._step(action)
        ended = (_flat(terminated) != 0) | (_flat(truncated) != 0)
        is_batch = getattr(ended, "ndim", 0) > 0
        if may_have_any(ended) if is_batch else ended:
            info = _with_returns(info, self._returns)
            self._returns = library_of(ended).where(ended, 0.0, self._returns) if is_batch else 0.0
        return *results, terminated, truncated, info


class _AgentReturns:
    """Follows a PettingZoo env. Either layer may be parallel or turn-based, since wrappers convert between the two."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self._outer = outer
        self._inner = inner
        self._returns = defaultdict[Any, Any](float)
        self._inner_step = inner.step
        inner.step = self.inner_step
        self._reset = outer.reset
        outer.reset = self.reset
        if hasattr(outer, "last"):
            self._last = outer.last
            outer.last = self.last
        else:
            self._step = outer.step
            outer.step = self.step

    def inner_step(self, action: Any) -> Any:
        result = self._inner_step(action)
        for agent, reward in (self._inner.rewards if result is None else result[1]).items():
            self._returns[agent] = self._returns[agent] + _flat(reward)
        return result

    def reset(self, **arguments: Any) -> Any:
        self._returns.clear()
        return self._reset(**arguments)

    def last(self, *arguments: Any, **keywords: Any) -> Any:
        *results, terminated, truncated, info = self._last(*arguments, **keywords)
        if terminated or truncated:
            info = _with_returns(info, self._returns.pop(self._outer.agent_selection, 0.0))
        return *results, terminated, truncated, info

    def step(self, actions: Any) -> Any:
        before = list(self._outer.agents)
        *results, terminations, truncations, infos = self._step(actions)
        for agent in before:
            if terminations.get(agent) or truncations.get(agent) or agent not in self._outer.agents:
                infos = {**infos, agent: _with_returns(infos.get(agent, {}), self._returns.pop(agent, 0.0))}
        return *results, terminations, truncations, infos


def _flat(values: Any) -> Any:
    values = np.asarray(values) if isinstance(values, list | tuple) else values
    return values.reshape(-1) if getattr(values, "ndim", 0) > 1 else values


def _with_returns(info: Any, returns: Any) -> Any:
    """Return a copy of one info, or of a list of them, with the returns. Those of a deeper layer stay."""
    if not isinstance(info, Mapping):
        return [_with_returns(each or {}, episode_returns) for each, episode_returns in zip(info, returns, strict=True)]
    if info.get("final_info") is not None:
        return {**info, "final_info": _with_returns(info["final_info"], returns)}
    return {OWN_RETURN: returns, **info}


@dataclass(frozen=True)
class NamedWrapper:
    """A wrapper's name and arguments. Parsing one imports and runs nothing."""

    text: str
    module: str  # It is empty for one of Gymnasium's wrappers.
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "NamedWrapper":
        """Read `Name`, `module:Name` or `module.Name`, which may be followed by literal arguments in brackets."""
        try:
            match: Any = _FORM.fullmatch(text)
            call: Any = ast.parse(f"wrapper{match['call'] or '()'}", mode="eval").body
            if not isinstance(call.func, ast.Name) or not all(each.arg for each in call.keywords):
                raise ValueError(text)
            arguments = tuple(map(ast.literal_eval, call.args))
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        except (AttributeError, SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            raise UsageError(
                f"--env_wrappers has {text!r:.100}. Write each as Name or module:Name, with any arguments in brackets "
                "as numbers, quoted text or lists: 'FrameStackObservation(stack_size=4)'."
            ) from None
        module = "" if match["module"] in (None, "gymnasium.wrappers") else match["module"]
        return cls(text, module, match["name"], arguments, keywords)

    def find(self, in_module: Any = None) -> Callable[..., Any]:
        """Look the wrapper up in its imported module, or else among Gymnasium's."""
        names = dir(in_module) if in_module else [name for name in gym.wrappers.__all__ if name[0].isupper()]
        if self.name not in names:
            otherwise = "Name one of gymnasium.wrappers, or one of your own as module:Name."
            raise UsageError(f"Unknown wrapper {self.name!r}. {did_you_mean(self.name, names, otherwise)}")
        try:
            return getattr(in_module or gym.wrappers, self.name)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            raise UsageError(f"The wrapper {self.name} needs a package that is missing: {error}") from None


def make_wrapped(
    make_env: Callable[[], Any],
    wrappers: Sequence[tuple[NamedWrapper, Callable[..., Any]]],
    normalizing_flags: Collection[str] | None,
) -> Any:
    """Make an env, wrap it with the first wrapper innermost, and pass it through `adapted`."""
    env = make_conforming(make_env)
    if any(apply is gym.wrappers.TimeLimit for _, apply in wrappers):
        env = _without_time_limit(env)
    # A wrapper of the user's may change the rewards.
    boundary = env if any(wrapper.module for wrapper, _ in wrappers) else None
    for wrapper, apply in wrappers:
        try:
            if not (wrapper.module or isinstance(env, gym.Env)):
                raise TypeError("it wraps a single Gymnasium env")
            env = apply(env, *wrapper.arguments, **wrapper.keywords)
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
            # Wrappers refuse an env with these errors.
            getattr(env, "close", lambda: None)()
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise UsageError(
                f"The wrapper {wrapper.text} does not fit this env: {cause}. Change --env_wrappers."
            ) from None
    try:
        return adapted(env, normalizing_flags, boundary)
    except UsageError:
        env.close()
        raise


def _without_time_limit(env: Any) -> Any:
    """Remove an env's own TimeLimit, which would cut a longer one short."""
    chain = [layer for layer in chain_of(env) if type(layer) is not gym.wrappers.TimeLimit]
    for outer, inner in itertools.pairwise(chain):
        outer.env = inner
    return chain[0]
