"""Some of the product's arithmetic on a device, against the CPU's in float32. It prints the relative error as JSON.

The arguments are one of the names in `CHECKS`, then flags of `train`.
"""

import atexit
import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, distributed, nn

from benchmarks.gpu.drones import Drones
from sf_core.compiling.compiler import EAGER, WARM_UP_CALLS, Compiler, CudaGraphs
from sf_core.config.command_line import parse_flags
from sf_core.config.commands import CloneConfig
from sf_core.config.sections import Config
from sf_core.distributed.ranks import DistributedRanks
from sf_core.envs.batch import EnvBatch
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.envs.simulators import RslRlEnv
from sf_core.envs.spec import EnvSpec
from sf_core.imitation.clone import Cloning, Steps
from sf_core.learning.algorithm import Algorithm, AlgorithmContext
from sf_core.learning.batcher import Batch, Batcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU, choose_device, uses_tf32, working_on
from sf_core.models.ranks import ALONE, Ranks
from sf_core.ppo.flags import samples_per_batch
from sf_core.ppo.ppo import PPO
from sf_core.processes.machine import Rank
from sf_core.sac.sac import SAC
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import Position, RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.settings.algorithms import TRAINING_SECTIONS
from sf_core.settings.loading import load_settings
from sf_envs.doom import DoomOptions

# The tolerances are for float32, and then for TF32 and bfloat16.
OF_VALUES = (1e-3, 0.05)
OF_STEPS = (0.02, 0.5)
SMALL_BATCH = {"batch_size": 64, "num_batches_per_epoch": 2}  # The CPU has to do the same work.
CALLS = WARM_UP_CALLS + 3  # A CUDA graph is replayed in the last of these.
COPIES = 16


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the flags, and where and how they are carried out."""

    flags: dict
    device: torch.device = CPU
    precision: torch.dtype = torch.float32
    is_reference: bool = True

    def doom(self) -> tuple[Config, ActorCritic]:
        settings = load_settings(SMALL_BATCH | self.flags | {"env": "doom_health_gathering_supreme"})
        view = settings.config.env_options.res_h, settings.config.env_options.res_w
        spec = EnvSpec(spaces.Box(0, 255, (3, *view), np.uint8), spaces.Discrete(5))
        return self._with_model(settings.for_env(spec).config, spec)

    def drones(self, **flags: object) -> tuple[Config, ActorCritic]:
        spec = probe_env(lambda: RslRlEnv(RepeatableDrones(COPIES)))
        spec = replace(spec, action_space=spaces.Box(-1, 1, (4,)))
        settings = load_settings({"env": "<drones>", "restart_behavior": "restart", "rollout": 16, **flags})
        return self._with_model(settings.for_env(spec).config, spec)

    def compiler(self, flag: str) -> Compiler:
        return CudaGraphs(flag) if self.flags.get(flag) and self.device.type == "cuda" else EAGER

    def _with_model(self, config: Config, spec: EnvSpec) -> tuple[Config, ActorCritic]:
        torch.manual_seed(0)
        model = ActorCritic(spec.for_model(config.model), config.model, self.precision)
        model.initialize()
        return config, model.to(self.device)


class RepeatableDrones(Drones):
    """Their episodes are short, and start alike on every device."""

    max_episode_length = 10

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape).to(self.device)


def device_of_rank(flags: dict) -> torch.device:
    first = choose_device(flags.get("device", "auto"))
    if first.type == "cpu":
        return first
    return torch.device("cuda", (first.index + Rank.detect().local_index) % torch.cuda.device_count())


def random_buffers(model: ActorCritic, config: Config, seed: int) -> RolloutBuffers:
    spec = model.spec
    buffers = RolloutBuffers(spec, model.state_size, config.batch.rollout, trajectories_of(config), 1, 1)
    rows = buffers[0]
    random = np.random.default_rng(seed)
    for images in (rows.obs["obs"], buffers.final_obs(0)["obs"]):
        images[:] = random.integers(256, size=images.shape, dtype=np.uint8)
    for array in (rows.rewards, rows.values, rows.action_parameters, buffers.noise(0)):
        array[:] = random.normal(0, 0.3, array.shape)
    if config.model.rnn_type != "attention":  # Its state says which of its slots are filled.
        rows.states[:] = random.normal(0, 0.3, rows.states.shape)
    rows.actions[:] = random.integers(spec.actions.parameters, size=rows.actions.shape)
    rows.valid[:] = rows.terminated[1, 0] = rows.truncated[2, -1] = True
    rows.episode_starts[1:] = rows.terminated | rows.truncated
    return buffers


def trajectories_of(config: Config) -> int:
    return samples_per_batch(config) // config.batch.rollout


def batch_of(buffers: RolloutBuffers, device: torch.device = CPU) -> Batch:
    batcher = Batcher(buffers, buffers.width, device)
    batcher.add(0)
    return batcher.take()[0]


def moves_of(modules: list[nn.Module], learn: Callable[[], object]) -> list[Tensor]:
    """Return how far each parameter moves."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    before = [parameter.detach().clone() for parameter in parameters]
    learn()
    return [after - first for after, first in zip(parameters, before, strict=True)]


def gradients(side: Side) -> list[Tensor]:
    config, model = side.doom()
    rows = batch_of(random_buffers(model, config, 0)).to(side.device).trajectories
    policy, values, state, _ = model(rows.obs, rows.states[0], rows.episode_starts)
    (policy.parameters.square().sum() + values.square().sum()).backward()
    return [policy.parameters, values, state, *(parameter.grad for parameter in model.parameters())]


def actions(side: Side) -> list[Tensor]:
    config, model = side.doom()
    buffers = random_buffers(model, config, 0)
    actor = Actor(model, buffers, side.device, compiler=side.compiler("cuda_graphs"))
    for step in range(CALLS):
        actor.act([Position(0, step)])
    rows = buffers[0]
    return [torch.tensor(each[:CALLS]) for each in (rows.action_parameters, rows.values, rows.states[1:])]


def updates(side: Side, ranks: Ranks = ALONE) -> list[Tensor]:
    config, model = side.doom()
    # The budget is short, so that a rate which a graph had fixed would show.
    config = config.with_values({"train_for_env_steps": 2 * CALLS * samples_per_batch(config) * ranks.size})
    context = AlgorithmContext(side.device, ranks=ranks, compiler=side.compiler("cuda_graph_updates"))
    learner = PPO(model, config, context)
    batches = (batch_of(random_buffers(model, config, CALLS * ranks.index + call)) for call in range(CALLS))
    return moves_of([model], lambda: list(map(learner.learn, batches)))


@functools.cache
def joined_ranks(device: torch.device) -> Ranks:
    store, index, size = next(distributed.rendezvous("env://"))
    ranks = DistributedRanks(store, index, size, device, timeout=60)
    atexit.register(ranks.close)
    return ranks


def updates_of_ranks(side: Side) -> list[Tensor]:
    """Under torchrun, the same ranks exchange a GPU's tensors through NCCL, and the CPU's through Gloo."""
    return updates(side, joined_ranks(device_of_rank(side.flags)))


def rollout_of_drones(side: Side, model: ActorCritic, config: Config) -> Batch:
    """The reference samples into NumPy arrays, and the other side into tensors on its device."""
    device = None if side.is_reference else str(side.device)
    envs = EnvBatch(model.spec, 1, device=device)
    envs.add(lambda: RslRlEnv(RepeatableDrones(COPIES, str(side.device))), EnvContext())
    buffers = RolloutBuffers(model.spec, model.state_size, config.batch.rollout, COPIES, 1, 1, device=device)
    acting = ActorCritic(model.spec, model.config)
    acting.load_state_dict(model.state_dict())
    actor = Actor(acting, buffers, side.device, compiler=side.compiler("cuda_graphs"))
    actor.version = 0
    group = RolloutGroup(envs, buffers)
    group.give_back(0)
    group.begin()
    torch.as_tensor(buffers.noise(0)).copy_(torch.randn(buffers.noise(0).shape))
    while group.position:
        actor.act([group.position])
        group.step()
    return batch_of(buffers, side.device)


def learning_from_drones(side: Side, algorithm: type[Algorithm], **flags: object) -> list[Tensor]:
    config, model = side.drones(**flags)
    batch = rollout_of_drones(side, model, config)
    rows = batch.trajectories
    compiler = side.compiler("cuda_graph_updates")
    learner = algorithm(model, config, AlgorithmContext(side.device, compiler=compiler, batch_device=side.device))
    modules = [model, *([learner.critics] if isinstance(learner, SAC) else [])]
    moves = moves_of(modules, lambda: [learner.learn(batch) for _ in range(CALLS)])
    # One tensor of each kind counts, since a small one's steps may be all rounding.
    return [rows.obs["policy"], rows.rewards, torch.cat([move.flatten() for move in moves])]


def simulator_with_ppo(side: Side) -> list[Tensor]:
    sizes = {"batch_size": 8 * COPIES, "num_batches_per_epoch": 2, "num_epochs": 1}
    return learning_from_drones(side, PPO, intrinsic_reward="on", **sizes)


def simulator_with_sac(side: Side) -> list[Tensor]:
    return learning_from_drones(side, SAC, algo="SAC", critic_warmup_env_steps=0, updates_per_step=1 / 128)


def cloning(side: Side) -> list[Tensor]:
    config, model = side.doom()
    rows = random_buffers(model, config, 0)[0]
    columns = zip(*(each.swapaxes(0, 1) for each in (rows.obs["obs"], rows.actions, rows.rewards)), strict=True)
    steps = Steps([Demonstration({"obs": obs}, chosen, rewards, True) for obs, chosen, rewards in columns])
    clone = Cloning(model, CloneConfig(), config.batch, side.device, seed=0)
    clone.fit_normalizers(steps)
    moves = moves_of([model], lambda: clone.train_epoch(steps, 0, lambda: False))
    return [torch.cat([move.flatten() for move in moves])]


CHECKS = {
    "gradients": (gradients, OF_VALUES),
    "actions": (actions, OF_VALUES),
    "updates": (updates, OF_STEPS),
    "ranks": (updates_of_ranks, OF_STEPS),
    "simulator": (simulator_with_ppo, OF_STEPS),
    "sac": (simulator_with_sac, OF_STEPS),
    "cloning": (cloning, OF_STEPS),
}


def main(name: str, *arguments: str) -> None:
    typed = parse_flags(arguments, "comparison", __doc__, [*TRAINING_SECTIONS, DoomOptions], {})
    flags = {"precision": "float32", **typed, "restart_behavior": "restart"}
    check, tolerances = CHECKS[name]
    device = device_of_rank(flags)
    precision = torch.bfloat16 if flags["precision"] == "bfloat16" else torch.float32
    with working_on(device, tf32=uses_tf32(flags["precision"], device)):
        ours = check(Side(flags, device, precision, is_reference=False))
    pairs = zip(ours, check(Side(flags)), strict=True)
    error = torch.stack([(own.cpu() - plain).norm() / plain.norm() for own, plain in pairs]).max().item()
    if not error < (tolerance := tolerances[flags["precision"] != "float32"]):
        sys.exit(f"The results differ from the CPU's by {error:.1e}, and {tolerance:g} is allowed.")
    if Rank.detect().is_main:
        print(json.dumps({"relative_error": error}))


if __name__ == "__main__":
    main(*sys.argv[1:])
