"""Keeping an env's own score beside the rewards that its wrappers change for learning.

The return of an inner layer goes into the last info of each episode, under `OWN_RETURN`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from sf_core.envs.infos import OWN_RETURN


def report_own_returns(outer: Any, inner: Any) -> None:
    """Have the env `outer` report the returns of its layer `inner`."""
    (_AgentReturns if is_pettingzoo(outer) else _Returns)(outer, inner)


def is_pettingzoo(env: Any) -> bool:
    return hasattr(env, "possible_agents")


class _Returns:
    """Follows a single env, or a batch that gives arrays, tensors or lists."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self._returns: Any = 0.0
        self._inner_step, inner.step = inner.step, self.inner_step
        self._step, outer.step = outer.step, self.step
        self._reset, outer.reset = outer.reset, self.reset

    def inner_step(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._returns = self._returns + _flat(result[1])
        return result

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        chosen = (arguments.get("options") or {}).get("reset_mask")
        self._returns = 0.0 if chosen is None else self._returns * ~np.asarray(chosen)
        return result

    def step(self, action: Any) -> Any:
        *results, terminated, truncated, info = self._step(action)
        ended = (_flat(terminated) != 0) | (_flat(truncated) != 0)
        if ended if isinstance(ended, bool) else ended.any():
            info = _with_returns(info, self._returns)
            self._returns = self._returns * (ended == 0)
        return *results, terminated, truncated, info


class _AgentReturns:
    """Follows a PettingZoo env. Either layer may be parallel or turn-based, since wrappers convert between the two."""

    def __init__(self, outer: Any, inner: Any) -> None:
        self._outer, self._inner, self._returns = outer, inner, defaultdict[Any, Any](float)
        self._inner_step, inner.step = inner.step, self.inner_step
        self._reset, outer.reset = outer.reset, self.reset
        if hasattr(outer, "last"):
            self._last, outer.last = outer.last, self.last
        else:
            self._step, outer.step = outer.step, self.step

    def inner_step(self, action: Any) -> Any:
        result = self._inner_step(action)
        for agent, reward in (self._inner.rewards if result is None else result[1]).items():
            self._returns[agent] = self._returns[agent] + _flat(reward)
        return result

    def reset(self, **arguments: Any) -> Any:
        self._returns.clear()
        return self._reset(**arguments)

    def last(self, *arguments: Any, **keywords: Any) -> Any:
        *results, terminated, truncated, info = self._last(*arguments, **keywords)
        if terminated or truncated:
            info = _with_returns(info, self._returns.pop(self._outer.agent_selection, 0.0))
        return *results, terminated, truncated, info

    def step(self, actions: Any) -> Any:
        before = list(self._outer.agents)
        *results, terminations, truncations, infos = self._step(actions)
        for agent in before:
            if terminations.get(agent) or truncations.get(agent) or agent not in self._outer.agents:
                infos = {**infos, agent: _with_returns(infos.get(agent, {}), self._returns.pop(agent, 0.0))}
        return *results, terminations, truncations, infos


def _flat(values: Any) -> Any:
    values = np.asarray(values) if isinstance(values, list | tuple) else values
    return values.reshape(-1) if getattr(values, "ndim", 0) > 1 else values


def _with_returns(info: Any, returns: Any) -> Any:
    """Return a copy of one info, or of a list of them, with the returns. Those of a deeper layer stay."""
    if not isinstance(info, Mapping):
        return [_with_returns(each or {}, own) for each, own in zip(info, returns, strict=True)]
    if info.get("final_info") is not None:
        return {**info, "final_info": _with_returns(info["final_info"], returns)}
    return {OWN_RETURN: returns, **info}
