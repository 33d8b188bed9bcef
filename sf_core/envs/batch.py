"""The one shape that the sampler sees: a batch of agent slots that step together."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from sf_core.envs.adapters import Adapter, Finished, SingleEnv, StepOutputs, VectorEnvs, batch_size_of
from sf_core.envs.context import EnvContext, building
from sf_core.envs.observations import MASK_KEY
from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault

EnvFactory = Callable[[], Any]


class EnvBatch:
    """Envs of one kind, added one by one. `first_obs` is what to act on first."""

    def __init__(self, spec: EnvSpec, count: int) -> None:
        self.spec, self.width = spec, count * spec.slots
        self._start = StepOutputs.allocate(spec, self.width)
        self.first_obs = self._start.obs
        self._adapters: list[Adapter] = []
        self._seeds: list[int] = []
        self._closing = ExitStack()

    def add(self, make_env: EnvFactory, context: EnvContext, random_steps: int = 0) -> None:
        with building(context):
            env = make_env()
        self._closing.callback(getattr(env, "close", lambda: None))
        size = batch_size_of(env)
        if (size or 1) != self.spec.slots:
            raise EnvFault(f"One env has {size or 1} slots and another {self.spec.slots}. Make them all alike.")
        self._batched = size is not None
        adapter = (VectorEnvs if self._batched else SingleEnv)(env, self.spec, len(self._adapters) * self.spec.slots)
        self._adapters.append(adapter)
        self._seeds.append(context.seed)
        with building(context):  # some envs start their simulator only now
            adapter.reset(context.seed, self.first_obs)
        self._play_at_random(adapter, random_steps, np.random.default_rng([context.seed, 1]))

    def restart(self) -> None:
        """Reset every env with its first seed."""
        for adapter, seed in zip(self._adapters, self._seeds, strict=True):
            adapter.reset(seed, self.first_obs)

    def step(self, actions: np.ndarray, out: StepOutputs) -> Finished:
        out.terminated[:], out.truncated[:], out.valid[:] = False, False, True
        finished: Finished = []
        for adapter, action in zip(self._adapters, self._decode(actions), strict=True):
            adapter.step(action, out, finished)
        return finished

    def call(self, method: str, arguments: tuple[Any, ...]) -> None:
        for adapter in self._adapters:
            adapter.call(method, arguments)

    def close(self) -> None:
        self._closing.close()

    def _decode(self, rows: np.ndarray) -> Iterable[Any]:
        """An action for each env."""
        if self._batched:
            return map(self.spec.actions.decode, rows.reshape(-1, self.spec.slots, rows.shape[1]))
        return self.spec.actions.decode_each(rows)

    def _play_at_random(self, adapter: Adapter, steps: int, random: np.random.Generator) -> None:
        allowed = self.first_obs[MASK_KEY][adapter.slots] if self.spec.masks else None
        for _ in range(steps):
            (action,) = self._decode(self.spec.actions.sample(random, allowed, self.spec.slots))
            adapter.step(action, self._start, [])
        adapter.forget_scores()  # an episode that began with random play is not the policy's score
