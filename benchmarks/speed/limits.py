"""The speed that a workload would have if it cost only its simulation and its model's arithmetic.

`against_peers.py` runs this in a process of its own. It prints one core's seconds for each frame, as JSON.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from sf_core.envs.probe import probe_env
from sf_core.envs.registry import env_factory
from sf_core.envs.spec import EnvSpec
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU, choose_precision
from sf_core.models.products import linear
from sf_core.processes.machine import Cpus, pin_to
from sf_core.settings.loading import load_settings

SECONDS = 2.0


def seconds_per_call(action: Callable[[], object]) -> float:
    action()
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        action()
        calls += 1
    return elapsed / calls


def simulation_seconds(make_env: Callable, spec: EnvSpec, count: int) -> float:
    """For one step, with random actions, as many envs as a worker has, and nothing stored."""
    random = np.random.default_rng(0)
    with contextlib.ExitStack() as closing:
        envs = [closing.enter_context(contextlib.closing(make_env())) for _ in range(count)]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)

        def step_all() -> None:
            rows = spec.actions.sample(random, None, count * spec.num_agents)
            if spec.num_agents > 1:
                envs[0].step(spec.actions.decode(rows))
                return
            for env, action in zip(envs, spec.actions.decode_each(rows), strict=True):
                if any(env.step(action)[2:4]):
                    env.reset()

        return seconds_per_call(step_all) / (count * spec.num_agents)


def operations(model: ActorCritic, spec: EnvSpec, recurrence: int, epochs: int) -> float:
    """To act on one sample, and then learn from it."""
    obs = {key: torch.from_numpy(array) for key, array in spec.allocate(recurrence, 1).items()}
    with FlopCounterMode(display=False) as forward:
        output = model(obs, torch.zeros(1, model.state_size), torch.zeros(recurrence, 1, dtype=torch.bool))
    with FlopCounterMode(display=False) as backward:
        (output.values.sum() + output.actions.parameters.sum()).backward()
    return ((1 + epochs) * forward.get_total_flops() + epochs * backward.get_total_flops()) / recurrence


def main(flags: dict) -> None:
    pin_to(Cpus.detect().allowed[-1:])
    torch.set_num_threads(1)
    settings = load_settings(flags)
    make_env = env_factory(flags["env"], settings.config.env_options)
    spec = probe_env(make_env)
    config = settings.for_env(spec).config
    square = torch.randn(1024, 1024).to(choose_precision(config.layout.precision, CPU, spec.observations.has_images))
    rate = 2 * 1024**3 / seconds_per_call(lambda: linear(square, square))
    work = operations(ActorCritic(spec, config.model), spec, config.batch.recurrence, config.flat()["num_epochs"])
    simulation = simulation_seconds(make_env, spec, flags.get("num_envs_per_worker", 16))
    print(json.dumps({"simulation": simulation / spec.frameskip, "arithmetic": work / rate / spec.frameskip}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
