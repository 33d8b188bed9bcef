"""A trained policy that takes raw observations and gives env-ready actions."""

import contextlib
import functools
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sf_core.config.commands import PlayingConfig
from sf_core.config.flags import build_section
from sf_core.config.sections import LocationConfig
from sf_core.envs.arrays import Array, to_numpy
from sf_core.envs.observations import Arrays
from sf_core.envs.seeds import seed_or_random
from sf_core.envs.spaces import MASK_KEY, ObservationKeys, parts_by_key, stacked
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault, UsageError
from sf_core.evaluation.inference import Inference
from sf_core.evaluation.players import chosen_agent, load_agent, saved_model
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device
from sf_core.models.distributions import Normal
from sf_core.playback.state import act_from_state, state_size
from sf_core.settings.config_file import location_of
from sf_core.storage.checkpoints import open_checkpoint
from sf_core.storage.folder import RunFolder

SOURCE = "given to the policy"
WHOLE_RESULT = "This is all that reset or step returned. Pass the observation alone: `obs, info = env.reset()`."


class _Given(NamedTuple):
    """The arguments of a call of the policy, as the model takes them. One observation is a batch of one here."""

    obs: Arrays
    state: Array
    rewards: np.ndarray
    is_batch: bool

    def as_result(self, rows: Array) -> np.ndarray:
        return to_numpy(rows if self.is_batch else rows[0])


class Policy:
    """A trained policy, as `load_policy` returns it.

    It takes one observation as a single env gives it, or a batch as a vector env does, and normalises it as in
    training. `observation_space` and `action_space` are those of a single env. `action_names` names each option of
    each choice, if the env did.
    """

    def __init__(self, model: ActorCritic, critic_keys: Collection[str], device: torch.device, seed: int) -> None:
        self.observation_space = model.spec.observation_space
        self.action_space = model.spec.action_space
        self.action_names = model.spec.action_names
        self._model = model.to(device)
        self._device = device
        self._actor_spec = model.spec.without_keys(critic_keys)
        self._critic_keys = [key for key in critic_keys if key in parts_by_key(self.observation_space)]
        self._state_size = state_size(model)
        generator = torch.Generator(device).manual_seed(seed)
        self._sampled_actions = Inference(model, functools.partial(_actions, model, generator))
        self._likeliest_actions = Inference(model, functools.partial(_actions, model, None))
        self._marginals = Inference(model, functools.partial(_marginals, model))
        self._features = Inference(model, functools.partial(_features, model))
        self._values = Inference(model, functools.partial(_values, model))

    def act(
        self,
        obs: Any,
        state: Tensor | None = None,
        deterministic: bool = False,
        *,
        action_mask: Any = None,
        reward: Any = None,
    ) -> tuple[Any, Tensor]:
        """Choose an action for `obs`. Return it, ready for `env.step`, and the state to pass with the next observation.

        A batch of N observations gives a batch of actions. `state`, [N or 1, state size], holds the recurrent state
        and any last action. Pass None at the start, and zero an env's row when its episode ends. `deterministic` takes
        the most likely action instead of sampling one. `action_mask` is for an env that gives its mask in the info. A
        mask in the observation is applied automatically. `reward` is the one that came with `obs`. A policy that was
        trained with `use_last_reward` needs it, and any other ignores it.
        """
        spec = self._actor_spec
        obs, state, rewards, is_batch = self._read(spec, _gathered(spec, obs), state, reward, self._info(action_mask))
        rows, state = (self._likeliest_actions if deterministic else self._sampled_actions)(obs, state, rewards)
        rows = to_numpy(rows)
        action = spec.actions.decode(rows) if is_batch else next(iter(spec.actions.decode_each(rows)))
        return action, torch.as_tensor(state, device=self._device)

    def action_probabilities(
        self, obs: Any, state: Tensor | None = None, *, action_mask: Any = None, reward: Any = None
    ) -> Any:
        """Return the distribution that `act` would sample from, given the same arguments.

        A discrete choice gives an array with each option's probability, [options] or [N, options]. A Box gives a pair
        of arrays, `mean` and `stddev`, from before it is rescaled or squashed. An action of several parts gives a list.
        """
        spec = self._actor_spec
        given = self._read(spec, _gathered(spec, obs), state, reward, self._info(action_mask))
        arrays = map(given.as_result, self._marginals(given.obs, given.state, given.rewards))
        parts = [Normal(next(arrays), next(arrays)) if part.continuous else next(arrays) for part in spec.actions.parts]
        return parts if len(parts) > 1 else parts[0]

    def features(self, obs: Any, state: Tensor | None = None, *, reward: Any = None) -> np.ndarray:
        """Return what the policy's last layer reads, after the encoder and any memory: [size], or [N, size]."""
        spec = self._actor_spec
        given = self._read(spec, _gathered(spec, obs), state, reward)
        return given.as_result(*self._features(given.obs, given.state, given.rewards))

    def value(self, obs: Any, state: Tensor | None = None, *, reward: Any = None) -> Any:
        """Estimate the discounted return from `obs`, in rewards scaled by `reward_scale`: a float, or an array [N].

        `state` and `reward` are those that `act` would be given with the same observation.
        """
        obs = _gathered(self._model.spec, obs)
        if isinstance(obs, Mapping) and (missing := [key for key in self._critic_keys if key not in obs]):
            raise UsageError(
                f"A value needs the observation's key {missing[0]!r}, which the critic sees. Only act can do without."
            )
        given = self._read(self._model.spec, obs, state, reward)
        values = given.as_result(*self._values(given.obs, given.state, given.rewards))
        return values if given.is_batch else float(values)

    def _info(self, action_mask: Any) -> dict[str, Any]:
        """Return the info that an env would have given with this mask."""
        if self._actor_spec.mask_in_info and action_mask is None:
            raise UsageError(
                "This policy was trained with masks. Pass action_mask=info['action_mask'] or env.action_masks(), "
                "or ones where the env gives none."
            )
        if action_mask is not None and not self._actor_spec.mask_in_info:
            raise UsageError("This policy's env has no action_mask in its info. Leave action_mask= out.")
        return {MASK_KEY: to_numpy(action_mask)}

    def _read(self, spec: EnvSpec, obs: Any, state: Any, reward: Any, info: dict[str, Any] | None = None) -> _Given:
        """Check and convert the observations that `spec` has. Only a call that chooses actions has an `info`."""
        try:
            leading = spec.observations.batch_shape_of(obs)
            arrays = spec.read(obs, info or {}, leading, info is not None, SOURCE)
        except EnvFault as fault:
            is_pair = isinstance(obs, tuple) and len(obs) in (2, 5) and isinstance(obs[-1], dict)
            raise UsageError(WHOLE_RESULT if is_pair else str(fault)) from None
        if not (count := leading[0] if leading else 1):
            raise UsageError("The batch is empty. Pass at least one observation.")
        state = self._checked(state, count)
        rewards = _checked_reward(reward, state) if spec.reads_last_reward else np.zeros(count, np.float32)
        inputs = arrays if leading else {key: array[None] for key, array in arrays.items()}
        return _Given(inputs, state, rewards, bool(leading))

    def _checked(self, state: Any, count: int) -> Array:
        shape = (count, self._state_size)
        if state is None:
            return np.zeros(shape, np.float32)
        is_array = isinstance(state, Tensor | np.ndarray)
        if not (is_array and state.shape[-1:] == shape[1:] and math.prod(state.shape[:-1]) == count):
            given = f"an array of shape {tuple(state.shape)}" if hasattr(state, "shape") else f"{state!r:.60}"
            raise UsageError(f"state is {given}. Pass the one that this policy's act returned last, or None to begin.")
        if self._device.type == "cpu":
            return np.require(to_numpy(state), np.float32, ("C", "W")).reshape(shape)
        return torch.as_tensor(state, dtype=torch.float32, device=self._device).reshape(shape)


def _actions(
    model: ActorCritic, generator: torch.Generator | None, obs: Arrays, state: Tensor, rewards: Tensor
) -> list[Tensor]:
    noise = model.draw_noise(len(state), generator) if generator else None
    decision = act_from_state(model, obs, state, rewards, noise)
    return [decision.actions, decision.state]


def _marginals(model: ActorCritic, obs: Arrays, state: Tensor, rewards: Tensor) -> list[Tensor]:
    parts = model.distribution(act_from_state(model, obs, state, rewards, None).parameters, obs).marginals()
    return [tensor for part in parts for tensor in (part if isinstance(part, Normal) else [part])]


def _features(model: ActorCritic, obs: Arrays, state: Tensor, rewards: Tensor) -> list[Tensor]:
    return [act_from_state(model, obs, state, rewards, None).features]


def _values(model: ActorCritic, obs: Arrays, state: Tensor, rewards: Tensor) -> list[Tensor]:
    return [model.returns_normalizer.invert(act_from_state(model, obs, state, rewards, None).values)]


def _checked_reward(reward: Any, state: Array) -> np.ndarray:
    if reward is None and not state.any():
        return np.zeros(len(state), np.float32)
    rewards = np.ravel(to_numpy(reward))
    if rewards.dtype.kind not in "biuf" or len(rewards) != len(state) or not np.isfinite(rewards).all():
        raise UsageError(
            f"This policy was trained with use_last_reward, and reward is {reward!r:.60}. "
            "Pass reward= as the env's step gave it with this observation."
        )
    return rewards.astype(np.float32)


def _gathered(spec: EnvSpec, obs: Any) -> Any:
    """Convert tensors to arrays, and a list of nested observations to the form that a vector env gives."""
    obs = to_numpy(obs)
    is_list = isinstance(obs, list) and obs and all(isinstance(each, Mapping | tuple) for each in obs)
    if not is_list or _is_single(spec, obs):
        return obs
    return stacked(spec.observation_space, obs, lambda space, values: values)


def _is_single(spec: EnvSpec, obs: Any) -> bool:
    """Return whether a list is one observation, which gives the parts of a Tuple space."""
    with contextlib.suppress(EnvFault):
        for field in spec.observations.fields:
            field.read(obs, (), SOURCE)
        return len(obs) == len(getattr(spec.observation_space, "spaces", obs))
    return False


def open_policy(
    run_dir: str | os.PathLike[str],
    flags: dict[str, object],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    custom: CustomParts,
) -> Policy:
    """Load a run's policy without building its env. This implements `sf_core.load_policy`."""
    location = build_section(LocationConfig, flags | location_of(Path(run_dir)))
    folder = RunFolder.at(location)
    playing = build_section(PlayingConfig, flags)
    if not folder.is_run:
        raise UsageError(folder.describe_absence(prefix=""))
    config, encoder_names = saved_model(folder)
    checkpoint = open_checkpoint(chosen_agent(location))

    stored = EnvSpec.from_plain(checkpoint["spaces"]) if "spaces" in checkpoint else None
    if stored is not None:
        observation_space = stored.observation_space if observation_space is None else observation_space
        action_space = stored.action_space if action_space is None else action_space
    if observation_space is None or action_space is None:
        raise UsageError("This checkpoint does not store its spaces. Pass observation_space= and action_space=.")
    names = stored.action_names if stored and action_space == stored.action_space else ()
    masked = stored is not None and stored.mask_in_info
    observation_space = ObservationKeys.of(config).select(observation_space)
    spec = EnvSpec(observation_space, action_space, mask_in_info=masked, action_names=names).for_model(config)
    model = load_agent(checkpoint, spec, config, encoder_names, custom)
    seed = seed_or_random(playing.seed)
    return Policy(model, config.critic_obs_keys, choose_device(playing.device), seed)
