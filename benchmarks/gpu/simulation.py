"""Doom's speed with random actions and nothing stored, on every usable CPU at once. It prints frames/s as JSON."""

import contextlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

import numpy as np

from sf_core.processes.machine import Cpus, pin_to
from sf_envs.doom import DoomOptions, make_doom_env

ENVS = 8  # on each CPU, as in training with a GPU


def frames_per_second(cpus: tuple[int, ...], seconds: float, all_ready: Barrier) -> float:
    pin_to(cpus)
    options, random = DoomOptions(), np.random.default_rng(cpus)
    with contextlib.ExitStack() as closing:
        envs = [closing.enter_context(make_doom_env("doom_health_gathering_supreme", options)) for _ in range(ENVS)]
        for env in envs:
            env.reset(seed=int(random.integers(2**31)))
        all_ready.wait()
        began, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            for env, action in zip(envs, random.integers(envs[0].action_space.n, size=ENVS), strict=True):
                if any(env.step(action)[2:4]):
                    env.reset()
            steps += ENVS
    return steps * options.env_frameskip / elapsed


if __name__ == "__main__":
    cpus, context = Cpus.detect(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cpus.usable, context) as pool:
        work = float(sys.argv[1]), manager.Barrier(cpus.usable)
        speeds = [pool.submit(frames_per_second, share, *work) for share in cpus.shares(cpus.usable, reserved=0)]
        print(json.dumps({"fps": sum(speed.result() for speed in speeds)}))
