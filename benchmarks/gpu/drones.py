"""A simulator for the benchmarks: quadrotors that must fly to a point and stay there, in rsl_rl's convention.

It needs only PyTorch, so that a peer can import it too, and its step never waits for the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SECONDS_PER_STEP = 0.02
GRAVITY = 9.81
FURTHEST = 3.0  # A drone that is this many metres from its target has crashed.
# Each row is one rotor's angular acceleration about x, y and z, for each unit of action.
TORQUES = [[10.0, 10.0, 2.0], [-10.0, 10.0, -2.0], [-10.0, -10.0, 2.0], [10.0, -10.0, -2.0]]


class Drones:
    """Each step pays up to 1, for being near the target and not spinning. So no episode can score 500."""

    num_actions = 4
    max_episode_length = 500

    def __init__(self, num_envs: int = 4096, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self.device = torch.device(device)
        self.cfg: dict = {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._torques = torch.tensor(TORQUES, device=device)
        self.reset()

    def reset(self) -> dict[str, Tensor]:
        self._state = self._fresh_states()
        self.episode_length_buf.zero_()
        return self.get_observations()

    def get_observations(self) -> dict[str, Tensor]:
        return {"policy": self._state}

    def step(self, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, dict]:
        position, velocity, up, forward, spin = self._state.split(3, 1)
        rotors = actions.clamp(-1, 1)
        axes = torch.stack([forward, up.cross(forward, 1), up], 2)
        spin = 0.98 * spin + SECONDS_PER_STEP * rotors @ self._torques
        turn = SECONDS_PER_STEP * (axes * spin[:, None]).sum(2)
        up = _unit(up + turn.cross(up, 1))
        forward = forward + turn.cross(forward, 1)
        forward = _unit(forward - up * (forward * up).sum(1, keepdim=True))
        acceleration = GRAVITY * (1 + rotors.mean(1, keepdim=True)) * up - 0.1 * velocity
        acceleration[:, 2] -= GRAVITY
        velocity = velocity + SECONDS_PER_STEP * acceleration
        position = position + SECONDS_PER_STEP * velocity

        distance = position.norm(dim=1)
        rewards = 1 / ((1 + 4 * distance.square()) * (1 + 0.05 * spin.square().sum(1)))
        self.episode_length_buf += 1
        crashed = distance > FURTHEST
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~crashed
        dones = crashed | time_outs
        moved = torch.cat([position, velocity, up, forward, spin], 1)
        self._state = torch.where(dones[:, None], self._fresh_states(), moved)
        self.episode_length_buf *= ~dones
        return self.get_observations(), rewards, dones, {"time_outs": time_outs, "log": {"distance": distance.mean()}}

    def _fresh_states(self) -> Tensor:
        """Each is a position relative to the target, a velocity, the drone's upward and forward axes, and its spin."""
        states = torch.zeros(self.num_envs, 15, device=self.device)
        states[:, :6] = 2 * self._random(self.num_envs, 6) - 1
        states[:, 8:10] = 1  # It is level, and faces along x.
        return states

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


def make(num_envs: int = 4096) -> Drones:
    """Build it on the device that sample-forge names."""
    import sf_core

    return Drones(num_envs, sf_core.env_context().device)


@torch.no_grad()
def score(act: Callable[[Any], Tensor], make_env: Callable[[int, str], Drones] = Drones, device: str = "cpu") -> float:
    """Return a policy's mean return in the first episode of 256 drones, which start alike for every policy."""
    with torch.random.fork_rng([device] if device != "cpu" else []):
        torch.manual_seed(0)
        env = make_env(256, device)
        obs = env.get_observations()
        returns = torch.zeros(env.num_envs, device=device)
        flying = torch.ones_like(returns)
        for _ in range(env.max_episode_length):
            obs, rewards, dones, _ = env.step(act(obs))
            returns += flying * rewards
            flying *= ~dones
    return returns.mean().item()
