"""What the rest of the system needs to know of an env, and its form as plain values in a checkpoint."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sf_core.envs.actions import ActionLayout
from sf_core.envs.observations import ObservationLayout


class EnvSpec:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, frameskip: int = 1) -> None:
        self.observations = ObservationLayout(observation_space)
        self.actions = ActionLayout(action_space)
        self.frameskip = frameskip

    @classmethod
    def of(cls, env: gym.Env) -> "EnvSpec":
        return cls(env.observation_space, env.action_space, env.metadata.get("frameskip", 1))

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "EnvSpec":
        return cls(_from_plain(plain["observation"]), _from_plain(plain["action"]), plain["frameskip"])

    def to_plain(self) -> dict[str, Any]:
        observation, action = _to_plain(self.observations.space), _to_plain(self.actions.space)
        return {"observation": observation, "action": action, "frameskip": self.frameskip}

    def fits(self, other: "EnvSpec") -> bool:
        """Whether a model built for one works on the other."""
        mine, theirs = ([(field.key, field.shape) for field in spec.observations.fields] for spec in (self, other))
        return mine == theirs and self.actions.choices == other.actions.choices

    def __str__(self) -> str:
        return f"observations {self.observations.space}, actions {self.actions.space}"


def _to_plain(space: Any) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            return {"type": "Dict", "parts": [[key, _to_plain(part)] for key, part in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "parts": [_to_plain(part) for part in space.spaces]}
        case spaces.Box():
            bounds = {"low": _compact(space.low), "high": _compact(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case _:
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def _from_plain(plain: dict[str, Any]) -> spaces.Space:
    match plain["type"]:
        case "Dict":
            return spaces.Dict([(key, _from_plain(part)) for key, part in plain["parts"]])
        case "Tuple":
            return spaces.Tuple([_from_plain(part) for part in plain["parts"]])
        case "Box":
            low, high = (np.full(plain["shape"], plain[bound], plain["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=plain["dtype"])
        case "Discrete":
            return spaces.Discrete(plain["n"], start=plain["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(plain["nvec"], start=plain["start"])
        case _:
            return spaces.MultiBinary(plain["n"])


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()
