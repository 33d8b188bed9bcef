"""The adapter for vector envs and other batched envs."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from sf_core.envs.adapters import Adapter, FinishedEpisodes, Outcome, StepOutputs, refuse_unexpected_mask
from sf_core.envs.arrays import (
    Array,
    Device,
    cast,
    copied,
    library_of,
    may_have_any,
    non_finite_rows,
    set_rows,
    to_numpy,
)
from sf_core.envs.copy_scores import NO_FINAL_OBSERVATION, CopyScores
from sf_core.envs.infos import (
    FINAL_OBSERVATION_KEYS,
    LIFE_LOST,
    LOG,
    REPORTED_KEYS,
    TIME_LIMIT_KEYS,
    Info,
    LogMeans,
    first_of,
    gathered,
    only,
)
from sf_core.envs.observations import Arrays
from sf_core.envs.simulators import RslRlEnv, spread_clocks
from sf_core.envs.spaces import MASK_KEY
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import layers_of

log = logging.getLogger(__name__)


class VectorEnvs(Adapter):
    """The adapter for a Gymnasium vector env in any autoreset mode, or another batched env (same-step autoreset).

    On a `device`, a step reads no value, since the host would have to wait for it. What the scores need is kept
    until `catch_up`.
    """

    def __init__(self, env: Any, spec: EnvSpec, first_index: int, device: Device = None) -> None:
        super().__init__(env, spec, first_index, device)
        self._declared_mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
        self._mode = AutoresetMode(self._declared_mode or usual)
        self._leading = (spec.num_agents,)
        self._device = device
        self._float_keys = [group.key for group in spec.observed_groups if group.dtype.kind == "f"]

    def reset(self, seed: int, into: StepOutputs) -> None:
        may_not_reset = not self._declared_mode and self._mode is AutoresetMode.SAME_STEP
        self._scores = CopyScores(self._spec, self._first_index, may_not_reset)
        if isinstance(self.env, RslRlEnv) and not self.env.can_reset:
            self._scores.forget(every=True)
        self._log = LogMeans()
        self._unscored_steps: list[tuple[Any, ...]] = []
        self._resetting: Array | None = None  # The next step of these copies only resets them.
        self._broken: Array | None = None  # These copies gave NaN or infinity in the last step.
        observation, info = self._calls.first_reset(seed)
        self._write(self._read(observation, gathered(info)), into.obs)
        self._stand_ins = copied({key: into.obs[key][self.indices] for key in self._float_keys})

    def step(self, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        """Each NumPy call counts with a fast env, so a step in which no episode ends makes few."""
        observation, rewards, terminated, truncated, given = self._calls.step(action)
        info = gathered(given)
        if MASK_KEY in info:
            refuse_unexpected_mask(self._spec, info)
        if LOG in info:
            self._log.add(info[LOG])
        final = first_of(FINAL_OBSERVATION_KEYS, info)
        if not self._declared_mode and (final is not None or info is not given):
            self._mode = AutoresetMode.SAME_STEP  # SuperSuit keeps the conventions from before Gymnasium 1.0.
        rewards = self._each(rewards)
        terminated = self._each(terminated)
        ended = library_of(terminated).logical_or(terminated, self._each(truncated))
        if self._resetting is not None:
            rewards = self._skip_resets(self._resetting, rewards, ended, out)
        out.rewards[self.indices] = rewards
        if LIFE_LOST in info:
            out.terminated[self.indices] |= cast(self._each(info[LIFE_LOST]), bool)

        ends = None
        if may_have_any(ended):
            truncated = self._end_episodes(observation, info, final, terminated, ended, out)
            reported = info.get("final_info", info)
            reported = only(REPORTED_KEYS, reported) if isinstance(reported, Mapping) else reported
            ends = ended, truncated, reported, self._mode, final is not None
        else:
            self._write(self._read(observation, info), out.obs)

        # A broken copy goes on until the env resets it. Its next step is lost too, since it acts on a stand-in.
        broken = self._find_broken(out, truncated if ends else None)
        if (lost := _either(broken, self._broken)) is not None:
            self._set_aside(broken, lost, out)
        self._broken = broken
        if self._device is None:
            self.diverged = self._scores.add(rewards, broken, ends, finished)
        else:  # A simulator overwrites the tensors that it has returned.
            self._unscored_steps.append((copied(rewards), broken, copied(ends)))

    def catch_up(self) -> Iterator[Outcome]:
        steps = to_numpy(self._unscored_steps)
        self._unscored_steps = []
        for rewards, broken, ends in steps:
            finished: FinishedEpisodes = []
            yield Outcome(finished, self._scores.add(rewards, broken, ends, finished))

    def take_log(self) -> dict[str, float]:
        return self._log.take()

    def forget_scores(self) -> None:
        self._scores.forget(every=False)

    def spread_time_limits(self, random: np.random.Generator) -> None:
        """Cut each copy's first episode short by a random amount, if the env allows that, and do not score those."""
        inner = getattr(self.env, "_env", None)  # ManiSkill's vector env keeps its wrappers there.
        if spread_clocks([*layers_of(self.env), *layers_of(inner)], random):
            self._scores.forget(every=True)

    def _end_episodes(
        self, observation: Any, info: Info, final: Any, terminated: Array, ended: Array, out: StepOutputs
    ) -> Array:
        """Write the ends and the observations of a step in which episodes may have ended. Return the truncations."""
        truncated = ended & library_of(ended).logical_not(terminated)
        if (timed_out := first_of(TIME_LIMIT_KEYS, info)) is not None:
            truncated |= ended & cast(self._each(timed_out), bool)
        set_rows(out.terminated[self.indices], ended, ~truncated)
        out.truncated[self.indices] = truncated
        has_reset = self._mode is AutoresetMode.SAME_STEP
        inputs = self._read(observation, info, True if has_reset else ~ended)
        if may_have_any(truncated):
            self._write(self._final_inputs(final, truncated) if has_reset else inputs, out.final_obs, truncated)
        self._write(inputs, out.obs)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.DISABLED and (mask := to_numpy(ended)).any():
            observation, info = self._calls.reset(options={"reset_mask": mask})
            self._write(self._read(observation, gathered(info), ended), out.obs, ended)
        return truncated

    def _skip_resets(self, resetting: Array, rewards: Array, ended: Array, out: StepOutputs) -> Array:
        """Count a reset-only step as an invalid one-step episode, so that the RNN state resets after it too.

        Returns the rewards without those of such steps.
        """
        self._resetting = None
        rewards = cast(rewards, np.float64)
        set_rows(rewards, resetting, 0)
        set_rows(ended, resetting, False)
        set_rows(out.terminated[self.indices], resetting, True)
        set_rows(out.valid[self.indices], resetting, False)
        return rewards

    def _find_broken(self, out: StepOutputs, truncated: Array | None) -> Array | None:
        """Return which copies gave NaN or infinity, or None if none is known to have."""
        own = self.indices
        broken = non_finite_rows(out.rewards[own])
        for key in self._float_keys:
            broken = _either(broken, non_finite_rows(out.obs[key][own]))
        for key in self._float_keys if truncated is not None and may_have_any(truncated) else ():
            if (rows := non_finite_rows(out.final_obs[key][own])) is not None:
                broken = _either(broken, rows & truncated)
        return broken

    def _set_aside(self, broken: Array | None, lost: Array, out: StepOutputs) -> None:
        """Make the step of each `lost` copy an invalid episode, and show each `broken` one its first observation."""
        if broken is not None:
            self._write(self._stand_ins, out.obs, broken)
        for array, value in ((out.rewards, 0), (out.terminated, True), (out.truncated, False), (out.valid, False)):
            set_rows(array[self.indices], lost, value)

    def _read(self, observation: Any, info: Info, acts: Array = True) -> Arrays:
        if self._device is None:
            return self._spec.read(observation, info, self._leading, acts)
        fields = self._spec.observations.fields
        return self._spec.by_group({each.key: each.arranged(each.find(observation), self._leading) for each in fields})

    def _write(self, inputs: Arrays, into: Arrays, chosen: Array | None = None) -> None:
        self._latest = into  # A step's last write is the observation to act on next.
        for key, value in inputs.items():
            if chosen is None:
                into[key][self.indices] = value
            else:
                set_rows(into[key][self.indices], chosen, value)

    def _each(self, values: Any) -> Array:
        if type(values) is np.ndarray and values.shape == self._leading and self._device is None:
            return values
        return self._calls.as_array(values).reshape(self._leading)

    def _final_inputs(self, final: Any, truncated: Array) -> Arrays:
        """Read the final observations of truncated episodes. `final` is a batch, or has one or None per agent."""
        is_one_by_one = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
        if final is not None and not is_one_by_one:
            return self._read(final, {}, acts=False)
        inputs = {key: array[self.indices] for key, array in self._latest.items()}
        if final is None:
            return inputs
        inputs = copied(inputs)
        for index in to_numpy(truncated).nonzero()[0]:
            if final[index] is None:
                log.warning(NO_FINAL_OBSERVATION)
                continue
            for key, value in self._spec.read(to_numpy(final[index]), {}, acts=False).items():
                inputs[key][index] = self._calls.as_array(value)
        return inputs


def _either(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None else first if second is None else first | second
