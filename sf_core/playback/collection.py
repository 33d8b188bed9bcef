"""The implementation of `sf_core.collect`: raw trajectories from a trained policy, with no learner."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sf_core.config.commands import CollectConfig
from sf_core.envs.adapters import as_reward
from sf_core.envs.arrays import is_tensor, to_numpy
from sf_core.envs.batch import EnvFactory
from sf_core.envs.family import EnvContext
from sf_core.envs.gymnasium_envs import for_one_env
from sf_core.envs.numbered import ENDLESS, NumberedEnvs, share_of_rounds
from sf_core.envs.observations import Arrays
from sf_core.envs.registry import Env
from sf_core.envs.seeds import derive_seeds, own_randomness, seed_or_random
from sf_core.envs.spaces import MASK_KEY, getter_of, grouped, leaves, nested
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault, UsageError
from sf_core.evaluation.episodes import Choice, Evaluation
from sf_core.evaluation.inference import Inference
from sf_core.evaluation.players import agent_for_env, chosen_agent
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device
from sf_core.settings.loading import Settings
from sf_core.storage.checkpoints import open_checkpoint


@dataclass(frozen=True)
class Transitions:
    """One batch from `collect`. Every array is [rollout, num_envs, ...], and each batch continues the one before.

    Observations and actions are nested as their spaces are, and are exactly what the env gave and took.
    """

    obs: Any
    actions: Any
    rewards: np.ndarray
    next_obs: Any  # At an episode's end, this is its final observation.
    terminated: np.ndarray
    truncated: np.ndarray
    log_probs: np.ndarray  # These are of the policy's own draw, before a Box action is rescaled and clipped.
    values: np.ndarray  # NaN if the env lacks a key that the critic alone sees


class _Packer:
    """Copies the values of a space into a few arrays, with one for all the leaves of the same shape and dtype."""

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self._stacks = grouped(leaves(space), lambda each: each[0] if _is_object(each[1]) else _form(each[1]))
        self._copiers = [(getter_of([path for path, _ in stack]), _copier(stack[0][1])) for stack in self._stacks]

    def pack(self, value: Any) -> list[Any]:
        return [copy_of(get(value)) for get, copy_of in self._copiers]

    def unpack(self, packs: Sequence[list[Any]], leading: tuple[int, ...]) -> Any:
        """Turn many results of `pack` into one nested value, whose arrays are [*leading, ...]."""
        by_path: dict[Any, np.ndarray] = {}
        for stack, values in zip(self._stacks, zip(*packs, strict=True), strict=True):
            is_object = _is_object(stack[0][1])
            whole = np.fromiter((each for (each,) in values), object)[:, None] if is_object else np.array(values)
            arrays = np.ascontiguousarray(whole.swapaxes(0, 1)).reshape(len(stack), *leading, *whole.shape[2:])
            by_path |= {path: array for (path, _), array in zip(stack, arrays, strict=True)}
        return nested(self._space, by_path)


def _is_object(leaf: spaces.Space) -> bool:
    return type(leaf) in (spaces.Text, spaces.OneOf)


def _copier(leaf: spaces.Space) -> Callable[[Any], Any]:
    return copy.deepcopy if _is_object(leaf) else functools.partial(np.array, dtype=leaf.dtype)


def _form(leaf: spaces.Space) -> Hashable:
    return leaf.shape, leaf.dtype


class _Recorded(gym.Wrapper):
    """Appends each transition to `steps`. It copies them, because an env may reuse its observation array."""

    def __init__(self, env: gym.Env, spec: EnvSpec, packers: Sequence[_Packer], steps: list[tuple[Any, ...]]) -> None:
        super().__init__(env)
        self._env_spec = spec
        self._observations, self._actions = packers
        self._steps = steps

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self._has_tensors = any(map(is_tensor, tree_leaves(observation)))
        self._latest = self._copy_of(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        taken = self._actions.pack(to_numpy(action) if self._has_tensors else action)
        result = self.env.step(action)
        observation, reward, terminated, truncated, _ = result
        acted_on = self._latest
        self._latest = self._copy_of(observation)
        self._steps.append((acted_on, taken, as_reward(reward), self._latest, bool(terminated), bool(truncated)))
        return result

    def _copy_of(self, observation: Any) -> list[Any]:
        observation = to_numpy(observation) if self._has_tensors else observation
        try:
            return self._observations.pack(observation)
        except (LookupError, TypeError, ValueError):
            self._env_spec.read(observation, {}, acts=False, source="from the env")  # This names the faulty key.
            raise EnvFault("An observation does not fit observation_space. Correct one of them.") from None


def open_collection(
    settings: Settings, config: CollectConfig, env: Env, custom: CustomParts
) -> tuple[EnvSpec, Generator[Transitions, None, None]]:
    """Load the policy, and return the env's spec and a generator of batches.

    This function is not a generator itself, so that bad input raises at once and not at the first batch.
    """
    checkpoint = open_checkpoint(chosen_agent(settings.config.location))
    device = str(choose_device(config.device))
    model, spec, options = agent_for_env(settings, checkpoint, env, custom, device)
    if spec.num_agents > 1 or spec.agents or options != for_one_env(options):
        raise UsageError("collect takes a single env of one agent. Pass env= a function that makes one.")
    make_env = settings.env_factory(env, options)
    return spec, _batches(model.to(device), spec, make_env, config, device)


def _batches(
    model: ActorCritic, spec: EnvSpec, make_env: EnvFactory, config: CollectConfig, device: str
) -> Generator[Transitions, None, None]:
    seed = seed_or_random(config.seed)
    (batch_seed,) = derive_seeds(seed, 0, "collection", 1)
    steps: list[tuple[Any, ...]] = []
    packers = (observations := _Packer(spec.observation_space)), _Packer(spec.action_space)
    shares = [share_of_rounds(ENDLESS, spec, index, config.num_envs) for index in range(config.num_envs)]
    with contextlib.closing(NumberedEnvs(spec, ENDLESS, shares, seed, share_generators=True)) as envs:
        for index in range(config.num_envs):
            envs.add(lambda: _Recorded(make_env(), spec, packers, steps), EnvContext(0, index, index, device=device))
        playing = Evaluation(envs, [model], config.eval_deterministic, explains=True)
        log_probs = Inference(model, functools.partial(_log_probs, model))
        leading = config.rollout, envs.width
        for _ in range(0, config.steps or sys.maxsize, config.rollout * envs.width):
            choices = []
            with own_randomness(batch_seed := batch_seed + 1):
                for _ in range(config.rollout):
                    playing.step()
                    choices.append(playing.choices[0])
            obs, actions, rewards, next_obs, terminated, truncated = zip(*steps, strict=True)
            steps.clear()
            yield Transitions(
                observations.unpack(obs, leading),
                packers[1].unpack(actions, leading),
                np.reshape(rewards, leading),
                observations.unpack(next_obs, leading),
                np.reshape(terminated, leading),
                np.reshape(truncated, leading),
                _log_probs_of(choices, log_probs),
                np.stack([each.values for each in choices]),
            )


def _log_probs(model: ActorCritic, masks: Arrays, parameters: Tensor, actions: Tensor) -> list[Tensor]:
    return [model.distribution(parameters, masks).log_prob(actions)]


def _log_probs_of(choices: Sequence[Choice], log_probs: Inference) -> np.ndarray:
    """Compute the log-probabilities of a whole rollout at once, [rollout, num_envs]."""
    masks = {MASK_KEY: np.concatenate([each.obs[MASK_KEY] for each in choices])} if MASK_KEY in choices[0].obs else {}
    parameters = np.concatenate([each.parameters for each in choices])
    (result,) = log_probs(masks, parameters, np.concatenate([each.actions for each in choices]))
    return to_numpy(result).reshape(len(choices), -1)
