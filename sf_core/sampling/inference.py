"""Batched inference: choosing actions for any number of waiting env groups in one forward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sf_core.config.sections import ExplorationConfig
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.cuda_graphs import GraphedSteps
from sf_core.models.devices import staging_buffer, wait_for
from sf_core.sampling.noise import CorrelatedNoise
from sf_core.sampling.rollout import Position
from sf_core.sampling.rollout_buffers import RolloutBuffers


class Actor:
    """Runs one player's model on the observations in the rollout buffers, and writes its actions back."""

    def __init__(
        self,
        model: ActorCritic,
        buffers: RolloutBuffers,
        device: torch.device,
        seed: int,
        player: int = 0,
        kind: int = 0,
        cuda_graphs: bool = False,
        exploration: ExplorationConfig = ExplorationConfig(),  # noqa: B008
    ) -> None:
        self.model = model.to(device).for_acting()
        self._step = GraphedSteps(self.model) if cuda_graphs and device.type == "cuda" else self.model.step
        self.version = -1  # of the model's weights: how many optimiser steps produced them
        self._buffers, self._device, self._player, self._kind = buffers, device, player, kind
        self._generator = torch.Generator(device)
        self._noise = CorrelatedNoise(model.spec.actions, exploration)
        self._staging: dict[str, Tensor] = {}
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Seed the sampling of actions."""
        self._generator.manual_seed(seed)

    @torch.inference_mode()
    def act(self, positions: Sequence[Position]) -> None:
        """Choose this player's actions at each position, and store them with the values and next RNN states."""
        buffers = self._buffers
        waiting = [
            (buffers.seen_by(self._kind, buffer), step, buffers.decisions_of(self._player, buffer, step))
            for buffer, step in positions
        ]
        obs = {
            key: self._upload(f"obs/{key}", [rows.obs[key][step, own] for rows, step, own in waiting])
            for key in waiting[0][0].obs
        }
        states = self._upload("states", [rows.states[step, own] for rows, step, own in waiting])
        each_starts = [rows.episode_starts[step, own] for rows, step, own in waiting]
        starts = self._upload("starts", each_starts)

        output = self._step(obs, states, starts)
        actions = self._download("actions", output.actions.sample(self._generator)[0])
        parameters = self._download("parameters", output.actions.parameters[0])
        values = self._download("values", output.values[0])
        next_states = self._download("next_states", output.state)
        wait_for(self._device)

        group = slice(0, 0)
        for (rows, step, own), count in zip(waiting, map(len, each_starts), strict=True):
            group = slice(group.stop, group.stop + count)
            rows.actions[step, own], rows.action_parameters[step, own] = actions[group], parameters[group]
            rows.values[step, own], rows.states[step + 1, own] = values[group], next_states[group]
            rows.policy_versions[step, own] = self.version
            self._noise.apply(rows, step, own, self.version)

    def _upload(self, name: str, parts: list[np.ndarray]) -> Tensor:
        first = torch.from_numpy(parts[0])
        if len(parts) == 1 and self._device.type == "cpu":
            return first
        staging = self._staged(name, sum(map(len, parts)), first)
        np.concatenate(parts, out=staging.numpy())
        return staging.to(self._device, non_blocking=True)

    def _download(self, name: str, tensor: Tensor) -> np.ndarray:
        """Start copying a tensor to the host. The returned array is filled only after `wait_for`."""
        if self._device.type == "cpu":
            return tensor.numpy()
        return self._staged(name, len(tensor), tensor).copy_(tensor, non_blocking=True).numpy()

    def _staged(self, name: str, rows: int, like: Tensor) -> Tensor:
        if name not in self._staging or len(self._staging[name]) < rows:
            self._staging[name] = staging_buffer((rows, *like.shape[1:]), like.dtype, self._device)
        return self._staging[name][:rows]
