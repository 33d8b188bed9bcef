"""A trained policy that takes raw observations and gives env-ready actions."""

import contextlib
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
from sf_core.envs.arrays import to_numpy
from sf_core.envs.probe import batch_shape_of, check_observation
from sf_core.envs.seeds import seed_or_random
from sf_core.envs.spaces import MASK_KEY, ObservationKeys, parts_by_key, stacked
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault, UsageError
from sf_core.evaluation.players import chosen_agent, load_agent, saved_model
from sf_core.models.actor_critic import ActorCritic, Decision
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device, working_on
from sf_core.models.distributions import Normal
from sf_core.playback.state import act_from_state, state_size
from sf_core.settings.config_file import location_of
from sf_core.storage.checkpoints import open_checkpoint
from sf_core.storage.folder import RunFolder

WHOLE_RESULT = "This is all that reset or step returned. Pass the observation alone: `obs, info = env.reset()`."


class _Seen(NamedTuple):
    """The model's inputs for a call of the policy, and its decision. One observation is a batch of one here."""

    inputs: dict[str, Tensor]
    decision: Decision
    is_batch: bool

    def as_array(self, rows: Tensor) -> np.ndarray:
        return (rows if self.is_batch else rows[0]).cpu().numpy()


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
        self._generator = torch.Generator(device).manual_seed(seed)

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
        seen = self._evaluate(
            spec, _gathered(spec, obs), state, reward, self._info(action_mask), True, not deterministic
        )
        rows = seen.decision.actions.cpu().numpy()
        action = spec.actions.decode(rows) if seen.is_batch else next(iter(spec.actions.decode_each(rows)))
        return action, seen.decision.state

    def action_probabilities(
        self, obs: Any, state: Tensor | None = None, *, action_mask: Any = None, reward: Any = None
    ) -> Any:
        """Return the distribution that `act` would sample from, given the same arguments.

        A discrete choice gives an array with each option's probability, [options] or [N, options]. A Box gives a pair
        of arrays, `mean` and `stddev`, from before it is rescaled or squashed. An action of several parts gives a list.
        """
        spec = self._actor_spec
        seen = self._evaluate(spec, _gathered(spec, obs), state, reward, self._info(action_mask), True, samples=False)
        parts = [
            Normal(*map(seen.as_array, part)) if isinstance(part, Normal) else seen.as_array(part)
            for part in self._model.distribution(seen.decision.parameters, seen.inputs).marginals()
        ]
        return parts if len(parts) > 1 else parts[0]

    def features(self, obs: Any, state: Tensor | None = None, *, reward: Any = None) -> np.ndarray:
        """Return what the policy's last layer reads, after the encoder and any memory: [size], or [N, size]."""
        spec = self._actor_spec
        seen = self._evaluate(spec, _gathered(spec, obs), state, reward, {}, acts=False, samples=False)
        return seen.as_array(seen.decision.features)

    def value(self, obs: Any, state: Tensor | None = None, *, reward: Any = None) -> Any:
        """Estimate the discounted return from `obs`, in rewards scaled by `reward_scale`: a float, or an array [N].

        `state` and `reward` are those that `act` would be given with the same observation.
        """
        obs = _gathered(self._model.spec, obs)
        if isinstance(obs, Mapping) and (missing := [key for key in self._critic_keys if key not in obs]):
            raise UsageError(
                f"A value needs the observation's key {missing[0]!r}, which the critic sees. Only act can do without."
            )
        seen = self._evaluate(self._model.spec, obs, state, reward, {}, acts=False, samples=False)
        values = self._model.returns_normalizer.invert(seen.decision.values)
        return values.cpu().numpy() if seen.is_batch else values.item()

    def _info(self, action_mask: Any) -> dict[str, Any]:
        """Return the info that an env would have given with this mask."""
        if self._actor_spec.mask_in_info and action_mask is None:
            raise UsageError(
                "This policy was trained with masks. Pass action_mask=info['action_mask'] or env.action_masks(), "
                "or ones where the env gives none."
            )
        if action_mask is not None and not self._actor_spec.mask_in_info:
            raise UsageError("This policy's env has no action_mask in its info. Leave action_mask= out.")
        return {MASK_KEY: action_mask}

    @torch.no_grad()
    def _evaluate(
        self, spec: EnvSpec, obs: Any, state: Any, reward: Any, info: dict[str, Any], acts: bool, samples: bool
    ) -> _Seen:
        """Run the model on the observations that `spec` has."""
        try:
            leading = batch_shape_of(spec, obs)
            check_observation(spec, obs, leading, "given to the policy", strict=False)
            arrays = spec.allocate(count := math.prod(leading))
            for key, value in spec.read(obs, to_numpy(info), leading, acts).items():
                arrays[key][:] = value
        except EnvFault as fault:
            is_pair = isinstance(obs, tuple) and len(obs) in (2, 5) and isinstance(obs[-1], dict)
            raise UsageError(WHOLE_RESULT if is_pair else str(fault)) from None
        if not count:
            raise UsageError("The batch is empty. Pass at least one observation.")
        inputs = {key: torch.from_numpy(array).to(self._device) for key, array in arrays.items()}
        state = self._checked(state, count)
        reward = self._checked_reward(reward, state) if spec.reads_last_reward else None
        noise = self._model.draw_noise(count, self._generator) if samples else None
        with working_on(self._device):
            return _Seen(inputs, act_from_state(self._model, inputs, state, reward, noise), bool(leading))

    def _checked_reward(self, reward: Any, state: Tensor) -> Tensor:
        if reward is None and not state.any():
            return state.new_zeros(len(state))
        rewards = np.ravel(to_numpy(reward))
        if rewards.dtype.kind not in "biuf" or len(rewards) != len(state) or not np.isfinite(rewards).all():
            raise UsageError(
                f"This policy was trained with use_last_reward, and reward is {reward!r:.60}. "
                "Pass reward= as the env's step gave it with this observation."
            )
        return torch.from_numpy(rewards.astype(np.float32)).to(self._device)

    def _checked(self, state: Any, count: int) -> Tensor:
        shape = (count, state_size(self._model))
        if state is None:
            return torch.zeros(shape, device=self._device)
        is_array = isinstance(state, Tensor | np.ndarray)
        if not (is_array and state.shape[-1:] == shape[1:] and np.prod(state.shape[:-1]) == count):
            given = f"an array of shape {tuple(state.shape)}" if hasattr(state, "shape") else f"{state!r:.60}"
            raise UsageError(f"state is {given}. Pass the one that this policy's act returned last, or None to begin.")
        return torch.as_tensor(state, dtype=torch.float32, device=self._device).reshape(shape)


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
        check_observation(spec, obs, (), "", strict=False)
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
