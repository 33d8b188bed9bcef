"""The Doom model's arithmetic on a device, against the CPU's in float32. It prints the relative error as JSON.

The arguments are "gradients" or "updates", then flags of `train`.
"""

import json
import sys

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sf_core.compiling.compiler import EAGER, WARM_UP_CALLS, CudaGraphs
from sf_core.config.command_line import parse_flags
from sf_core.config.sections import Config
from sf_core.envs.spec import EnvSpec
from sf_core.learning.algorithm import AlgorithmContext
from sf_core.learning.batcher import Batch, Batcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU, choose_device
from sf_core.ppo.flags import samples_per_batch
from sf_core.ppo.ppo import PPO
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.settings.algorithms import TRAINING_SECTIONS
from sf_core.settings.loading import load_settings
from sf_envs.doom import DoomOptions

TOLERANCES = {("gradients", False): 1e-3, ("gradients", True): 0.05, ("updates", False): 0.02, ("updates", True): 0.5}
SMALL_BATCH = {"batch_size": 64, "num_batches_per_epoch": 2}  # the CPU has to do the same work


def random_batch(spec: EnvSpec, config: Config, state_size: int, seed: int) -> Batch:
    trajectories = samples_per_batch(config) // config.batch.rollout
    buffers = RolloutBuffers(spec, state_size, config.batch.rollout, trajectories, 1, 1)
    rows, random = buffers[0], np.random.default_rng(seed)
    for images in (rows.obs["obs"], buffers.final_obs(0)["obs"]):
        images[:] = random.integers(256, size=images.shape, dtype=np.uint8)
    for array in (rows.states, rows.rewards, rows.values, rows.action_parameters):
        array[:] = random.normal(0, 0.3, array.shape)
    rows.actions[:] = random.integers(spec.actions.parameters, size=rows.actions.shape)
    rows.valid[:], rows.terminated[1, 0], rows.truncated[2, -1] = True, True, True
    rows.episode_starts[1:] = rows.terminated | rows.truncated
    batcher = Batcher(buffers, trajectories, CPU)
    batcher.add(0)
    return batcher.take()[0]


def doom_spec(config: Config) -> EnvSpec:
    view = config.env_options.res_h, config.env_options.res_w
    return EnvSpec(spaces.Box(0, 255, (3, *view), np.uint8), spaces.Discrete(5))


def results(what: str, config: Config, device: torch.device, precision: torch.dtype) -> list[Tensor]:
    """The outputs and each parameter's gradient, or how far each parameter has moved in some updates."""
    spec = doom_spec(config)
    torch.manual_seed(0)
    model = ActorCritic(spec, config.model, precision)
    model.initialize()
    model.to(device)
    if what == "gradients":
        rows = random_batch(spec, config, model.state_size, 0).to(device).trajectories
        policy, values, state, _ = model(rows.obs, rows.states[0], rows.episode_starts)
        (policy.parameters.square().sum() + values.square().sum()).backward()
        return [policy.parameters, values, state, *(parameter.grad for parameter in model.parameters())]

    before, updates = [parameter.detach().clone() for parameter in model.parameters()], WARM_UP_CALLS + 3
    # The budget is short, so that a rate which a graph had fixed would show.
    config = config.with_values({"train_for_env_steps": 2 * updates * samples_per_batch(config)})
    compiler = CudaGraphs("cuda_graph_updates") if config.cuda.cuda_graph_updates and device.type == "cuda" else EAGER
    learner = PPO(model, config, AlgorithmContext(device, compiler=compiler))
    for seed in range(updates):
        learner.learn(random_batch(spec, config, model.state_size, seed))
    return [after - first for after, first in zip(model.parameters(), before, strict=True)]


def main(what: str, *arguments: str) -> None:
    typed = parse_flags(arguments, "comparison", __doc__, [*TRAINING_SECTIONS, DoomOptions], {})
    flags = SMALL_BATCH | typed | {"env": "doom_health_gathering_supreme", "restart_behavior": "restart"}
    settings = load_settings(flags)
    config = settings.for_env(doom_spec(settings.config)).config
    is_low = config.layout.precision == "bfloat16"
    torch.backends.cudnn.allow_tf32 = False  # it would round the convolutions to 10 bits
    ours = results(what, config, choose_device(config.layout.device), torch.bfloat16 if is_low else torch.float32)
    pairs = zip(ours, results(what, config, CPU, torch.float32), strict=True)
    error = torch.stack([(own.cpu() - plain).norm() / plain.norm() for own, plain in pairs]).max().item()
    if not error < (tolerance := TOLERANCES[what, is_low]):
        sys.exit(f"The {what} differ from the CPU's by {error:.1e}, and {tolerance:g} is allowed.")
    print(json.dumps({"relative_error": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])
