"""Making the envs of the default family: Gymnasium ids, the user's functions and classes, and EnvPool's envs."""

import dataclasses
import functools
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from sf_core.config.flags import Inherit, flag
from sf_core.config.keywords import Keywords, decode
from sf_core.config.sections import Config
from sf_core.envs.family import building, env_context
from sf_core.envs.infos import LIFE_LOST
from sf_core.errors import UsageError, did_you_mean, require_extra

DEFAULT_SIZE = 64
PLAIN_PYTHON = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.")
STEPS_PER_START = 10_000  # For up to this many steps of such an env, other processes would gain nothing.
# This key of a pool's metadata says whether it observes other values than Gymnasium's env.
UNLIKE_SINGLE = "unlike_single"

CANNOT_DRAW = (
    "The env is not set to draw. Let its factory take render_mode and keep it as an attribute, or use --no_render."
)


@dataclass(frozen=True)
class VectorOptions:
    env_agents: int | None = flag(
        None, "Train on vector envs of this many each: the id's native one, if it has one. EnvPool's: 64.", at_least=1
    )
    envpool: bool = flag(False, "Train on EnvPool's version of the env. It needs the envpool extra.")
    envpool_num_threads: int | None = flag(
        None, "Threads of each pool. Default: its worker's CPUs.", inherit=Inherit.NEVER, at_least=1
    )
    envpool_thread_affinity_offset: int = flag(
        -1, "Pin a pool's threads to the CPUs from this one on. -1: no.", inherit=Inherit.NEVER, at_least=-1
    )
    envpool_contact_forces: bool = flag(
        True, "Have a pool compute the contact forces that its env observes, as Gymnasium does.", before=False
    )


class Pool(VectorEnv):
    """An EnvPool pool as a Gymnasium vector env. A pool is seeded when it is built, so another seed builds another."""

    def __init__(self, env_id: str, options: VectorOptions, arguments: dict[str, Any]) -> None:
        require_extra("envpool", "envpool", "--envpool")
        import envpool

        if env_id not in (known := envpool.list_all_envs()):
            raise UsageError(f"EnvPool has no {env_id}. {did_you_mean(env_id, known, 'Leave out --envpool.')}")
        observes_contacts = env_id.startswith("Humanoid") or arguments.get("use_contact_force")
        if options.envpool_contact_forces and observes_contacts:
            has_option = hasattr(envpool.make_spec(env_id).config, "post_constraint")
            arguments = {"post_constraint": True} | arguments if has_option else arguments
        self.num_envs = options.env_agents or DEFAULT_SIZE
        self._make = functools.partial(
            envpool.make_gymnasium,
            env_id,
            num_envs=self.num_envs,
            num_threads=options.envpool_num_threads
            or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0),
            thread_affinity_offset=options.envpool_thread_affinity_offset,
            **arguments,
        )
        self._unused_seed: int | None = None
        self._build(env_context().seed)
        lacks_contacts = bool(observes_contacts and not arguments.get("post_constraint"))
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, UNLIKE_SINGLE: lacks_contacts}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed not in (None, self._unused_seed):
            self._pool.close()
            self._build(seed)
        self._unused_seed = None
        observation, info = self._pool.reset()
        self._lives = info.get("lives")
        return observation, {}

    def step(self, actions: Any) -> Any:
        *results, info = self._pool.step(actions)
        before = self._lives
        self._lives = info.get("lives")
        return *results, {} if before is None else {LIFE_LOST: info["lives"] < before}

    def close_extras(self, **arguments: Any) -> None:
        if hasattr(self, "_pool"):  # Gymnasium 1.1 closes even an env whose constructor raised
            self._pool.close()

    def _build(self, seed: Any) -> None:
        self._pool = self._make(seed=seed % (2**31 - self.num_envs))  # Its envs use consecutive seeds from this one.
        self._unused_seed = seed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool's own bounds, which users cannot change
            self.single_observation_space = self._pool.observation_space
            self.single_action_space = self._pool.action_space


@dataclass(frozen=True)
class GymnasiumOptions(VectorOptions):
    """Gymnasium"""

    env_kwargs: Keywords | None = flag(None, "Arguments of the env's constructor: NAME=VALUE ..., or JSON.")
    eval_env_kwargs: Keywords | None = flag(
        None,
        "The same for evaluation during training. Default: --env_kwargs, unless --eval_env is given.",
        replaces="env_kwargs",
    )


def for_one_env(options: Any) -> Any:
    """Return the options with vectorisation off. Playback and evaluation use single envs, however training batched."""
    if isinstance(options, VectorOptions):
        return dataclasses.replace(options, env_agents=None, envpool=False)
    return options


def as_batch_of_one(options: Any) -> Any:
    """Return the options for a vector env of size 1, or None if training is not vectorised.

    This is for when the vector env differs from the single one.
    """
    if isinstance(options, VectorOptions) and (options.env_agents or options.envpool):
        return dataclasses.replace(options, env_agents=1)
    return None


def is_plain_python(config: Config, env: object) -> bool:
    """Return whether a run's env is one of Gymnasium's own in plain Python, just as it is registered.

    Those cannot crash or hang, and use no global generator. `env` is the one that was passed as code, if any.
    """
    spec = None if callable(env) else gym.registry.get(config.run.env)
    if spec is None or spec.additional_wrappers or config.wrappers.env_wrappers:
        return False
    return str(spec.entry_point).startswith(PLAIN_PYTHON) and config.env_options == GymnasiumOptions()


def is_quicker_in_this_process(config: Config, env: object, episodes: int) -> bool:
    """Return whether some episodes need no isolation, and take less time than new processes would save."""
    if not is_plain_python(config, env):
        return False
    return episodes * (gym.registry[config.run.env].max_episode_steps or math.inf) <= STEPS_PER_START


def make_registered(spec: gym.envs.registration.EnvSpec, options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make a registered Gymnasium env: single, vectorised or from EnvPool, as `options` say."""
    arguments = decode(options.env_kwargs or {})
    if options.envpool:
        return Pool(spec.id, options, arguments)
    try:
        if spec.entry_point is None:
            return gym.make_vec(spec, options.env_agents or 1, **arguments)
        make = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        if options.env_agents and str(spec.vector_entry_point).startswith("ale_py"):
            return _make_ale_vector(spec, options.env_agents, arguments)
        if options.env_agents:
            spec = dataclasses.replace(spec, entry_point=_numbered(make, options.env_agents))
            return gym.make_vec(spec, options.env_agents, **arguments)
        if render_mode:  # Not every constructor takes it, so it is passed only when frames are wanted.
            modes = (getattr(make, "metadata", None) or {}).get("render_modes", ())
            arguments["render_mode"] = render_mode if render_mode in modes else "rgb_array"
        arguments.setdefault("disable_env_checker", True)  # Our own check runs once, not in every env.
        env = gym.make(dataclasses.replace(spec, order_enforce=False), **arguments)  # We always reset first.
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"{spec.id} needs a package that is missing: {' '.join(str(error).split())}") from None
    except TypeError as error:
        if render_mode and "unexpected keyword argument 'render_mode'" in str(error):
            raise UsageError(CANNOT_DRAW) from None
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in arguments):
            raise UsageError(f"--env_kwargs does not fit {spec.id}: {error.__cause__ or error}.") from None
        raise
    return _checked_to_draw(env) if render_mode else env


def make_from_callable(make: Callable[..., Any], options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make an env from the user's function or class, vectorised if `options.env_agents` is set."""
    arguments = decode(options.env_kwargs or {})
    signature = inspect.signature(make)
    if options.envpool:
        raise UsageError("--envpool needs the id of an env that EnvPool has, not code. Use --env_agents alone.")
    parameter = signature.parameters.get("render_mode")
    if render_mode and (parameter or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())):
        arguments["render_mode"] = "rgb_array"
    elif parameter and parameter.default is parameter.empty:
        arguments.setdefault("render_mode", None)
    try:  # A decorator may take other arguments than the function that it wraps.
        inspect.signature(make, follow_wrapped=False).bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"The env's factory cannot be called: {error}. Name its arguments in --env_kwargs, or wrap it in a "
            "function that needs none."
        ) from None
    if options.env_agents:
        return make_vector(functools.partial(make, **arguments), options.env_agents)
    return _checked_to_draw(make(**arguments)) if render_mode else make(**arguments)


def _make_ale_vector(spec: gym.envs.registration.EnvSpec, count: int, arguments: dict[str, Any]) -> Any:
    """Make ALE's vector env with its clipping of rewards in a wrapper, so that the score can be taken before it."""
    unclipped: dict[str, Any] = arguments | {"reward_clipping": False}
    env = gym.make_vec(spec, count, **unclipped)
    return gym.wrappers.vector.ClipReward(env, -1, 1) if arguments.get("reward_clipping", True) else env


def make_vector(make_env: Callable[[], Any], count: int) -> Any:
    """Make a vector env of `count` single envs, which it steps in turn."""
    return gym.vector.SyncVectorEnv([_numbered(make_env, count)] * count)


def _numbered(make: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Wrap `make` so that each of a vector env's `count` sub-envs gets its own index and seed in `env_context()`."""
    context = env_context()
    numbers = itertools.count()

    def make_next(**arguments: Any) -> Any:
        number = next(numbers) % count
        index = context.env_index * count + number
        index_in_worker = context.slot_index * count + number
        with building(
            dataclasses.replace(context, seed=context.seed + number, env_index=index, slot_index=index_in_worker)
        ):
            return make(**arguments)

    return make_next


def _checked_to_draw(env: Any) -> Any:
    if getattr(env, "render_mode", None) not in ("rgb_array", "rgb_array_list"):
        getattr(env, "close", lambda: None)()
        raise UsageError(CANNOT_DRAW)
    return env
