"""Evaluation: playing a batch of envs for their scores, without storing trajectories."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.batch import EnvBatch
from sf_core.envs.infos import Episode, objective_of
from sf_core.models.actor_critic import ActorCritic
from sf_core.sampling.matchmaker import Scoreboard


class PlayerAssignment(NamedTuple):
    """Which player controls each agent of an env. A player is an index into the evaluation's models."""

    players: tuple[int, ...]  # Each agent index has a player. The reported scores are player 0's.
    swaps: bool = False  # If so, the players rotate between the agents after each game.


def share_out(episodes: int, games: int) -> list[int]:
    """Split `episodes` as evenly as possible between `games`."""
    return [episodes // games + (game < episodes % games) for game in range(games)]


class Evaluation:
    """Plays the envs' parallel games until each has finished its number of episodes in `quotas`.

    Taking the first episodes to finish instead would favour short ones. A model that is None plays at random.
    """

    def __init__(
        self,
        envs: EnvBatch,
        models: Sequence[ActorCritic | None],
        quotas: Sequence[float],
        deterministic: bool,
        seed: int,
        assignment: PlayerAssignment | None = None,
    ) -> None:
        self._envs = envs
        self._models = models
        self._deterministic = deterministic
        self._assignment = assignment or PlayerAssignment((0,) * len(envs.spec.agent_kinds))
        self._num_agents = len(self._assignment.players)
        self._remaining = np.array(quotas, float)
        self._device = next((model.returns_normalizer.scale.device for model in models if model), torch.device("cpu"))
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._random = np.random.default_rng(seed)
        self._out = StepOutputs.allocate(envs.spec, envs.width)
        self._next = envs.first
        self._states = [torch.zeros(envs.width, each.state_size if each else 0, device=self._device) for each in models]
        self._starts = np.ones(envs.width, bool)
        self._scoreboard = Scoreboard()
        self._players = np.resize(self._assignment.players, envs.width)
        if self._assignment.swaps:
            self._players = (self._players + np.arange(envs.width) // self._num_agents) % len(models)

    @property
    def done(self) -> bool:
        return not self._remaining.any()

    def step(self) -> list[tuple[int, Episode]]:
        """Step every env once. Returns (game index, episode) for each episode that ended within its game's quota."""
        actions = self._choose_actions(self._starts)
        self._starts = self._starts & self._next.idle
        finished = self._envs.step(actions, self._out)
        self._next = self._out
        self._starts |= self._out.terminated | self._out.truncated
        if self._envs.spec.agents:
            self._scoreboard.note(finished)
            finished = [(first // self._num_agents, self._game_result(first)) for first in self._envs.ended_games()]
        counted = []
        for game, episode in finished:
            if self._remaining[game]:
                self._remaining[game] -= 1
                counted.append((game, episode))
        return counted

    @torch.inference_mode()
    def log_probs_and_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-probabilities and values of the last step, each [agents]. It assumes one player."""
        model, obs, (actions, parameters, values, _) = self._last
        log_probs = model.distribution(parameters, obs).log_prob(actions)
        return log_probs.cpu().numpy(), model.returns_normalizer.invert(values).cpu().numpy()

    def _game_result(self, first: int) -> Episode:
        """Return player 0's episode. With several players, add each one's reward and outright win, numbered from 1."""
        agents = slice(first, first + self._num_agents)
        played = self._scoreboard.close(range(first, agents.stop), self._players.tolist())
        episodes = [played.get(player, {"reward": 0.0, "len": 0.0}) for player in range(len(self._models))]
        if self._assignment.swaps and self._starts[agents].all():
            self._players[agents] = (self._players[agents] + 1) % len(self._models)
        result = dict(episodes[0])
        objectives = [objective_of(episode) for episode in episodes]
        for number, episode in enumerate(episodes if len(episodes) > 1 else (), 1):
            won = sum(other >= objective_of(episode) for other in objectives) == 1
            result |= {f"reward_{number}": episode["reward"], f"wins_{number}": float(won)}
        return result

    @torch.inference_mode()
    def _choose_actions(self, starts: np.ndarray) -> np.ndarray:
        spec = self._envs.spec
        device = self._device
        rows = np.zeros((self._envs.width, spec.action_columns), np.float32)
        for player, (model, states) in enumerate(zip(self._models, self._states, strict=True)):
            (indices,) = ((self._players == player) & ~self._next.idle).nonzero()
            if model is None:
                rows[indices] = spec.random_actions(self._random, self._next.obs)[indices]
            elif len(indices):
                inputs = spec.inputs_of(spec.agent_kinds[indices[0] % self._num_agents], self._next.obs)
                obs = {key: torch.from_numpy(array[indices]).to(device) for key, array in inputs.items()}
                noise = None if self._deterministic else model.draw_noise(len(indices), self._generator)
                decision = model.act(obs, states[indices], torch.from_numpy(starts[indices]).to(device), noise)
                rows[indices, : decision.actions.shape[-1]] = decision.actions.cpu().numpy()
                states[indices] = decision.state
                self._last = model, obs, decision
        return rows
