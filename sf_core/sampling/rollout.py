"""Stepping one env group, drawing the noise of its actions, and writing its rollouts into buffers."""

import functools
from collections import deque
from typing import NamedTuple

import torch

from sf_core.config.sections import NoiseConfig
from sf_core.envs.adapters import Outcome, StepOutputs
from sf_core.envs.arrays import Array, Device, library_of, to_numpy
from sf_core.envs.batch import EnvBatch
from sf_core.envs.infos import Episode
from sf_core.envs.spec import EnvSpec
from sf_core.models.distributions import draw_noise
from sf_core.sampling.matchmaker import Matchmaker
from sf_core.sampling.rollout_buffers import RolloutBuffers, Trajectories, noise_sizes

Ended = tuple[int, int, int, Episode]  # This is a player, a step, a column and the episode that ended there.


class ActionNoise:
    """Draws an env group's noise, a rollout at a time. So its actions do not depend on who chooses them, or when.

    The noise of Gaussian actions may be made an autoregressive process:

        noise_t = correlation * noise_(t-1) + sqrt(1 - correlation^2) * independent noise

    Each step's noise is still standard normal, so its log-probability is the policy's own. That biases the gradient,
    so the correlation fades as the policy is trained. Each rollout and each episode starts afresh.

    The idea is after Hollenstein et al. 2024 (arXiv:2312.11091), who use coloured noise. The first-order process and
    its fading are ours.
    """

    def __init__(self, spec: EnvSpec, config: NoiseConfig, seed: int, device: Device = None) -> None:
        self._config = config
        self._device = torch.device(device or "cpu")
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._reals, self._options = noise_sizes(spec)
        self.is_correlated = bool(self._reals and config.noise_correlation)

    def draw(self, noise: Array) -> None:
        """Fill `noise`, [T, N, columns], with independent numbers."""
        drawn = draw_noise(noise.shape[:2], self._reals, self._options, self._generator, self._device)
        torch.as_tensor(noise).copy_(drawn)

    def correlate(self, noise: Array, rows: Trajectories[Array], step: int) -> None:
        """Make the noise of `step` follow on from that of the step before, which has been taken."""
        left = 1 - rows.policy_versions[step - 1].clip(min=0) / self._config.noise_correlation_steps
        follows = ~(rows.idle[step - 1] | rows.episode_starts[step])
        kept = (self._config.noise_correlation * left.clip(min=0) * follows)[:, None]
        last, now = noise[step - 1 : step + 1, :, : self._reals]
        now[:] = kept * last + library_of(kept).sqrt(1 - kept**2) * now

    def note_rollout(self, rows: Trajectories[Array]) -> None:
        """Stop correlating once the policies that played these rows have been trained for long enough."""
        if self.is_correlated:
            self.is_correlated = int(rows.policy_versions[-1].min()) < self._config.noise_correlation_steps


class Position(NamedTuple):
    """A time step in a rollout buffer."""

    buffer: int
    step: int


class RolloutGroup:
    """A batch of envs that fills its rollout buffers one after another.

    Call `begin`, then `step` each time the actions at `position` have been written, until `position` is None.
    """

    def __init__(
        self,
        envs: EnvBatch,
        buffers: RolloutBuffers,
        matchmaker: Matchmaker | None = None,
        noise: ActionNoise | None = None,
    ) -> None:
        self.envs = envs
        self.matchmaker = matchmaker or Matchmaker(envs)
        self.position: Position | None = None  # None while it waits for a free buffer
        self._buffers = buffers
        self._noise = noise or ActionNoise(envs.spec, NoiseConfig(), 0, envs.device)
        self._outputs_at = functools.cache(self._make_outputs)
        self._free: deque[int] = deque()
        self._carried_obs = envs.first.obs
        self._carried_idle = envs.first.idle
        self._carried_state: Array | float = 0.0
        self._carried_starts: Array | bool = True

    def give_back(self, buffer: int) -> None:
        """Accept a buffer that the learner has released."""
        self._free.append(buffer)

    def begin(self) -> bool:
        """Start a rollout where the last one ended, if none is in progress and a buffer is free.

        Returns whether it did.
        """
        if self.position is not None or not self._free:
            return False
        self.position = Position(self._free.popleft(), 0)
        trajectories = self._buffers[self.position.buffer]
        for key, array in trajectories.obs.items():
            array[0] = self._carried_obs[key]
        trajectories.states[0] = self._carried_state
        trajectories.episode_starts[0] = self._carried_starts
        trajectories.idle[0] = self._carried_idle
        if self._buffers.mixed:  # Otherwise every id stays zero.
            trajectories.policy_ids[:] = self.matchmaker.players
        self._noise.draw(self._buffers.noise(self.position.buffer))
        self.matchmaker.change_opponent()
        return True

    def step(self) -> list[Ended]:
        """Step the envs with the actions at `position`. Returns the episodes that ended.

        On a device, the host waits only at a rollout's last step, which returns all of that rollout's episodes.
        """
        assert self.position is not None
        buffer, step = self.position
        trajectories = self._buffers[buffer]
        out = self._outputs_at(buffer, step)
        finished = self.envs.step(trajectories.actions[step], out)
        starts = trajectories.episode_starts[step + 1]
        library_of(starts).logical_or(out.terminated, out.truncated, out=starts)
        if self.envs.spec.agents:  # An idle agent keeps its RNN state until its next turn.
            idle = trajectories.idle[step]
            starts |= trajectories.episode_starts[step] & idle
            trajectories.states[step + 1, idle] = trajectories.states[step, idle]
        lost = self.envs.lost_indices
        episodes = self._note_outcome(trajectories, step, Outcome(finished, lost)) if finished or lost else []
        if self.matchmaker.after_step(finished, starts):
            trajectories.policy_ids[step + 1 :] = self.matchmaker.players

        if step + 1 < self._buffers.rollout:
            self.position = Position(buffer, step + 1)
            if self._noise.is_correlated:
                self._noise.correlate(self._buffers.noise(buffer), trajectories, step + 1)
        else:
            self.position = None
            for earlier, outcome in enumerate(self.envs.catch_up()):
                episodes += self._note_outcome(trajectories, earlier, outcome)
            self._noise.note_rollout(trajectories)
            # Only this group writes to the buffer, and `begin` reads these before it does.
            self._carried_obs = out.obs
            self._carried_state = trajectories.states[-1]
            self._carried_starts = starts
            self._carried_idle = out.idle
        return episodes

    def _note_outcome(self, trajectories: Trajectories[Array], step: int, outcome: Outcome) -> list[Ended]:
        for column in outcome.lost:
            self._discard_episode(trajectories, step, column)
        players = self.matchmaker.players
        return [(players[column], step, column, episode) for column, episode in outcome.finished]

    @staticmethod
    def _discard_episode(trajectories: Trajectories[Array], step: int, column: int) -> None:
        """Mark as invalid the steps of an agent's current episode that are in this rollout."""
        starts = to_numpy(trajectories.episode_starts[: step + 1, column])
        steps = slice(starts.nonzero()[0].max(initial=0), step + 1)
        trajectories.valid[steps, column] = False
        trajectories.rewards[steps, column] = 0
        for array in trajectories.obs.values():
            # The normalisers see every sample, and these may have been diverging.
            if array.dtype == library_of(array).float32:
                array[steps, column] = array[step + 1, column]

    def _make_outputs(self, buffer: int, step: int) -> StepOutputs:
        trajectories = self._buffers[buffer]
        return StepOutputs(
            obs={key: array[step + 1] for key, array in trajectories.obs.items()},
            final_obs={key: array[step] for key, array in self._buffers.final_obs(buffer).items()},
            rewards=trajectories.rewards[step],
            terminated=trajectories.terminated[step],
            truncated=trajectories.truncated[step],
            valid=trajectories.valid[step],
            idle=trajectories.idle[step + 1],
        )
