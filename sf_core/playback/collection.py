"""The implementation of `sf_core.collect`: raw trajectories from a trained policy, with no learner."""

import contextlib
import copy
import functools
import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sf_core.config.commands import CollectConfig
from sf_core.envs.adapters import as_reward
from sf_core.envs.arrays import to_numpy
from sf_core.envs.batch import EnvFactory
from sf_core.envs.family import EnvContext
from sf_core.envs.gymnasium_envs import for_one_env
from sf_core.envs.numbered import ENDLESS, NumberedEnvs, share_of_rounds
from sf_core.envs.registry import Env
from sf_core.envs.seeds import derive_seeds, own_randomness, seed_or_random
from sf_core.envs.spaces import stacked
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.evaluation.episodes import Evaluation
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


class _Recorded(gym.Wrapper):
    """Appends each transition to `steps`. It copies them, because an env may reuse its observation array."""

    def __init__(self, env: gym.Env, steps: list[tuple[Any, ...]]) -> None:
        super().__init__(env)
        self._steps = steps

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self._latest = copy.deepcopy(to_numpy(observation))
        return observation, info

    def step(self, action: Any) -> Any:
        taken = copy.deepcopy(to_numpy(action))
        result = self.env.step(action)
        observation, reward, terminated, truncated, _ = result
        acted_on = self._latest
        self._latest = copy.deepcopy(to_numpy(observation))
        self._steps.append((acted_on, taken, as_reward(reward), self._latest, bool(terminated), bool(truncated)))
        return result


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
    shares = [share_of_rounds(ENDLESS, spec, index, config.num_envs) for index in range(config.num_envs)]
    with contextlib.closing(NumberedEnvs(spec, ENDLESS, shares, seed, share_generators=True)) as envs:
        for index in range(config.num_envs):
            envs.add(lambda: _Recorded(make_env(), steps), EnvContext(0, index, index, device=device))
        playing = Evaluation(envs, [model], config.eval_deterministic)
        for _ in range(0, config.steps or sys.maxsize, config.rollout * envs.width):
            predictions = []
            with own_randomness(batch_seed := batch_seed + 1):
                for _ in range(config.rollout):
                    playing.step()
                    predictions.append(playing.log_probs_and_values())
            kinds = spec.observation_space, spec.action_space, None, spec.observation_space, None, None
            columns = zip(kinds, zip(*steps, strict=True), strict=True)
            as_array = functools.partial(_as_array, (config.rollout, envs.width))
            arrays = [stacked(space, values, as_array) for space, values in columns]
            steps.clear()
            yield Transitions(*arrays, *np.stack(predictions, 1))


def _as_array(leading: tuple[int, int], space: spaces.Space | None, values: Sequence[Any]) -> np.ndarray:
    """Stack the values of a space that is not nested into an array [*leading, ...]."""
    is_object = isinstance(space, spaces.Text | spaces.OneOf)
    array = np.fromiter(values, object) if is_object else np.array(values, getattr(space, "dtype", None))
    return array.reshape(*leading, *array.shape[1:])
