"""How SAC fits into a run, and the runs that it refuses."""

import functools
from collections.abc import Iterator, Sequence

import torch
from gymnasium import spaces

from sf_core.config.flags import flags_of
from sf_core.config.sections import BatchConfig, Config, ExplorationConfig, LossConfig
from sf_core.envs.actions import LARGEST_BOUND
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spaces import leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.learning.algorithm import AlgorithmFactory
from sf_core.learning.replay_buffer import transition_dtype
from sf_core.models.actor_critic import ActorCritic
from sf_core.processes.machine import free_memory
from sf_core.sac.sac import SAC, Critics, SACConfig
from sf_core.training.algorithm_plan import AlgorithmPlan, LearnerTerms
from sf_core.workers.messages import ModelFactory

USE_PPO = "Use --algo=PPO."
USED = {"gamma", "reward_sign", "reward_scale", "reward_clip", "value_bootstrap", "rollout", "batch_size"}
OF_PPO = {*flags_of(BatchConfig, LossConfig, ExplorationConfig), "optimizer", "cuda_graph_updates"} - USED


class SACPlan(AlgorithmPlan):
    """SAC trains one policy without memory, from vectors to bounded Box actions."""

    how_to_explore = "start from --demonstrations"

    def check(self, config: Config, model: ModelFactory, ranks: int, demonstrations: Sequence[Demonstration]) -> None:
        for applies, reason in _refusals(config, model, ranks):
            if applies:
                raise UsageError(f"SAC {reason}")
        capacity = config.sac.replay_buffer_size
        if (shown := sum(map(len, demonstrations))) > capacity:
            raise UsageError(
                f"The demonstrations have {shown:,} steps, and the replay buffer holds {capacity:,}. "
                "Raise --replay_buffer_size."
            )
        if (needed := capacity * transition_dtype(model.spec).itemsize) > (free := free_memory()):
            raise UsageError(
                f"A replay buffer of {capacity:,} steps needs {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB "
                "of memory is free. Lower --replay_buffer_size."
            )

    def collected_batch(self, config: Config, spec: EnvSpec) -> BatchConfig:
        """Return one rollout of every env."""
        layout, rollout = config.layout, config.batch.rollout
        envs = (layout.num_workers or 1) * (layout.num_envs_per_worker or layout.worker_num_splits or 1)
        return BatchConfig(rollout, 1, envs * spec.num_agents * rollout, num_batches_per_epoch=1)

    def factory(self, terms: LearnerTerms) -> AlgorithmFactory:
        config, budget = terms.config, terms.config.run.train_for_env_steps
        sections, warmup = (config.sac, config.loss, config.optimizer), config.algorithm.critic_warmup_env_steps
        sac = SACConfig(
            *sections, config.batch.batch_size, budget, warmup, terms.frames_per_step, terms.steps_per_batch
        )
        demonstrations = terms.demonstrations
        return functools.partial(SAC, config=sac, device=terms.device, seed=terms.seed, demonstrations=demonstrations)

    def optimizer_steps_per_step(self, config: Config) -> float:
        return config.sac.updates_per_step

    def work_per_step(self, config: Config, model: ActorCritic) -> int:
        inputs = sum(field.shape[0] for field in model.spec.observations.fields) + model.spec.actions.columns
        with torch.device("meta"):
            critics = Critics(inputs, config.sac.critic_mlp_layers)
        return sum(each.numel() for each in (*model.parameters(), *critics.parameters())) * config.batch.batch_size

    def reads_values(self, config: Config) -> bool:
        return False

    def unused_flags(self, config: Config) -> dict[str, str]:
        return dict.fromkeys(OF_PPO, "it belongs to PPO")

    def describe(self, config: Config, spec: EnvSpec) -> Iterator[str]:
        sac, capacity = config.sac, config.sac.replay_buffer_size
        size = capacity * transition_dtype(spec).itemsize / 2**20
        critics = f"two more critics {list(sac.critic_mlp_layers)}"
        yield f"SAC: that model learns from {critics}, updates per step {sac.updates_per_step:g}"
        yield f"Replay buffer: {capacity:,} steps in {size:,.0f} MiB"

    def advice_for_learning(self, config: Config) -> Iterator[str]:
        yield f"lower --updates_per_step from {config.sac.updates_per_step:g}"

    def advice_for_idle_learner(self) -> str:
        return "learn more from each frame with a higher --updates_per_step"


def _refusals(config: Config, model: ModelFactory, ranks: int) -> Iterator[tuple[bool, str]]:
    """Yield whether each limit is passed, and what to say. Each may rely on those before it."""
    spec, policies = model.spec, config.policies
    yield bool(spec.agents), f"trains one agent, and this env has several. {USE_PPO}"
    boxes = [leaf for _, leaf in leaves(spec.action_space)]
    is_bounded = all(isinstance(box, spaces.Box) and _is_bounded(box) for box in boxes)
    yield (
        not is_bounded,
        f"needs Box actions with finite bounds, and this env has {_line(spec.action_space)}. {USE_PPO}",
    )
    yield spec.has_images, "reads vectors, and this env has images. Leave them out with --obs_keys, or use --algo=PPO."
    yield model.template.state_size > 0, "cannot train a recurrent core. Leave it out, or use --algo=PPO."
    yield model.template.extra_head is not None, "has no place for an extra head. Leave it out, or use --algo=PPO."
    several = (policies.num_policies or 1) > 1 or policies.self_play or config.pbt.with_pbt
    yield several, "trains one policy. Leave out --num_policies, --with_pbt and --self_play, or use --algo=PPO."
    yield ranks > 1, "runs on one rank. Start it without torchrun."
    yield config.optimizer.adapts_to_kl, "has no KL divergence to adapt to. Use --lr_schedule=constant or linear_decay."
    is_scaled = config.model.squash_actions and config.model.rescale_actions
    yield not is_scaled, "needs --squash_actions and --rescale_actions, also in a run that it is to start from."


def _is_bounded(box: spaces.Box) -> bool:
    return bool((abs(box.low.astype(float)) < LARGEST_BOUND).all() and (box.high < LARGEST_BOUND).all())


def _line(space: spaces.Space) -> str:
    return " ".join(str(space).split())[:200]
