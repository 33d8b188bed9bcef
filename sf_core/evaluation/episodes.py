"""Evaluation: playing a batch of envs for their scores, without storing trajectories."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.arrays import Array, to_numpy, zeros
from sf_core.envs.infos import Episode, objective_of
from sf_core.envs.numbered import NumberedEnvs, Round
from sf_core.envs.observations import Arrays
from sf_core.envs.spec import EnvSpec
from sf_core.evaluation.inference import Inference
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU
from sf_core.models.distributions import draw_noise
from sf_core.sampling.matchmaker import Scoreboard
from sf_core.sampling.rollout_buffers import noise_sizes

NOISE_STEPS = 32  # An env's noise is drawn for this many steps at a time.


class PlayerAssignment(NamedTuple):
    """Which player controls each agent of an env. A player is an index into the evaluation's models."""

    players: tuple[int, ...]  # Each agent index has a player. The reported scores are player 0's.
    swaps: bool = False  # If so, the players rotate between the agents from one episode's number to the next.


class Choice(NamedTuple):
    """What a model saw and decided for the agents at the batch indices `indices`. Each array has a row for each."""

    model: ActorCritic
    indices: np.ndarray
    obs: Arrays
    actions: np.ndarray
    parameters: np.ndarray  # These describe the distribution that the actions came from.
    values: np.ndarray


class _Chance:
    """The random numbers of the players in one round of one env. They depend on nothing but that round."""

    def __init__(self, spec: EnvSpec, of_round: Round) -> None:
        self.round = of_round
        # Neither stream may be the one that the env makes from the same seed.
        self.random = np.random.default_rng([of_round.seed, 1])
        self.noise = self._noise(spec, torch.Generator().manual_seed(int(self.random.integers(2**32))))

    @staticmethod
    def _noise(spec: EnvSpec, generator: torch.Generator) -> Iterator[np.ndarray]:
        while True:
            yield from draw_noise((NOISE_STEPS, spec.num_agents), *noise_sizes(spec), generator, CPU).numpy()


class Evaluation:
    """Plays the envs' episodes with one model for each player. A model that is None plays at random.

    It keeps the `choices` of the last step only if it `explains`, since they need the critic.
    """

    def __init__(
        self,
        envs: NumberedEnvs,
        models: Sequence[ActorCritic | None],
        deterministic: bool,
        assignment: PlayerAssignment | None = None,
        explains: bool = False,
    ) -> None:
        self.choices: dict[int, Choice] = {}  # These are of the models that acted in the last step, by player.
        self.out = StepOutputs.allocate(envs.spec, envs.width)  # This holds the results of the last step.
        self._envs = envs
        self._models = models
        self._deterministic = deterministic
        self._assignment = assignment or PlayerAssignment((0,) * len(envs.spec.agent_kinds))
        self._num_agents = len(self._assignment.players)
        self._explains = explains
        self._deciders = [Inference(each, functools.partial(self._decide, each)) if each else None for each in models]
        self._next = envs.first
        self._states: list[Array] = [_first_state(model, envs.width) if model else None for model in models]
        self._starts = np.ones(envs.width, bool)
        self._scoreboard = Scoreboard()
        self._players = np.zeros(envs.width, int)
        self._chances: dict[int, _Chance] = {}

    @property
    def done(self) -> bool:
        return self._envs.done

    @property
    def rounds_played(self) -> list[Round]:
        """The round of each env that the last step belonged to."""
        return [chance.round for chance in self._chances.values()]

    def step(self) -> list[tuple[int, Episode]]:
        """Step every env that has an episode to play. Returns (number, episode) for each that ended."""
        envs = self._envs
        self._follow_rounds()
        actions = self._choose_actions(self._starts)
        self._starts = self._starts & self._next.idle
        finished = envs.step(actions, self.out)
        self._next = self.out
        self._starts |= self.out.terminated | self.out.truncated
        if envs.spec.agents:
            self._scoreboard.note(finished)
            finished = [(first, self._game_result(first)) for first in envs.numbers]
        return [(envs.numbers[index], episode) for index, episode in finished if index in envs.numbers]

    def _follow_rounds(self) -> None:
        """Give each env that has begun a round its players and their random numbers."""
        spec = self._envs.spec
        for env, current in enumerate(self._envs.rounds):
            if env not in self._chances or self._chances[env].round is not current:
                self._chances[env] = _Chance(spec, current)
                rotation = current.number if self._assignment.swaps else 0
                players = np.resize(self._assignment.players, spec.num_agents)
                self._players.reshape(-1, spec.num_agents)[env] = (players + rotation) % len(self._models)

    def _game_result(self, first: int) -> Episode:
        """Return player 0's episode. With several players, add each one's reward and outright win, numbered from 1."""
        played = self._scoreboard.close(range(first, first + self._num_agents), self._players.tolist())
        episodes = [played.get(player, {"reward": 0.0, "len": 0.0}) for player in range(len(self._models))]
        result = dict(episodes[0])
        objectives = [objective_of(episode) for episode in episodes]
        for number, episode in enumerate(episodes if len(episodes) > 1 else (), 1):
            won = sum(other >= objective_of(episode) for other in objectives) == 1
            result |= {f"reward_{number}": episode["reward"], f"wins_{number}": float(won)}
        return result

    def _choose_actions(self, starts: np.ndarray) -> np.ndarray:
        spec = self._envs.spec
        rows = np.zeros((self._envs.width, spec.action_columns), np.float32)
        noise = [] if self._deterministic else [np.concatenate([next(each.noise) for each in self._chances.values()])]
        self.choices = {}
        for player, (model, decide, states) in enumerate(zip(self._models, self._deciders, self._states, strict=True)):
            (indices,) = ((self._players == player) & ~self._next.idle).nonzero()
            if model is None or decide is None:
                rows[indices] = self._random_actions()[indices]
            elif len(indices):
                own = slice(None) if len(indices) == len(rows) else indices
                obs = self._inputs_of(model, indices)
                actions, states[own], *reasons = decide(obs, states[own], *(each[own] for each in (starts, *noise)))
                rows[own, : actions.shape[-1]] = actions = to_numpy(actions)
                if self._explains:
                    self.choices[player] = Choice(model, indices, obs, actions, *map(to_numpy, reasons))
        return rows

    def _inputs_of(self, model: ActorCritic, indices: np.ndarray) -> Arrays:
        """Copy these agents' inputs. A player from another run may group the fields in another way than the env."""
        spec = self._envs.spec
        kind = spec.agent_kinds[indices[0] % self._num_agents]
        obs = {key: array.take(indices, 0) for key, array in spec.inputs_of(kind, self._next.obs).items()}
        is_alike = obs.keys() == model.spec.inputs.keys()
        return obs if is_alike else model.spec.by_group(spec.kinds[kind].by_field(obs))

    def _decide(
        self, model: ActorCritic, obs: Arrays, state: Tensor, starts: Tensor, noise: Tensor | None = None
    ) -> list[Tensor]:
        actions, parameters, values, state, _ = model.act(obs, state, starts, noise)
        reasons = [parameters, model.returns_normalizer.invert(values)] if self._explains else []
        return [actions, state, *reasons]

    def _random_actions(self) -> np.ndarray:
        spec = self._envs.spec
        rows = []
        for env, chance in self._chances.items():
            agents = slice(env * spec.num_agents, (env + 1) * spec.num_agents)
            rows.append(spec.random_actions(chance.random, {key: each[agents] for key, each in self._next.obs.items()}))
        return np.concatenate(rows)


def _first_state(model: ActorCritic, width: int) -> Array:
    return zeros((width, model.state_size), np.float32, None if model.device.type == "cpu" else str(model.device))
