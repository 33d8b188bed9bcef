"""A small PPO learner, and random batches for it."""

import numpy as np
import torch
from gymnasium import spaces
from running import config_with

from sf_core.compiling.compiler import EAGER
from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.learning.algorithm import AlgorithmContext
from sf_core.learning.batcher import Batch
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.ranks import ALONE
from sf_core.ppo.ppo import PPO
from sf_core.sampling.rollout_buffers import Trajectories
from sf_core.storage.checkpoint_format import CheckpointFormat

STEPS, WIDTH = 4, 6
SPEC = EnvSpec(spaces.Box(0, 255, (3, 36, 44), np.uint8), spaces.Discrete(3))
FORMAT = CheckpointFormat(SPEC, {})
MODEL = ModelConfig(
    encoder_conv_mlp_layers=(16,),
    use_rnn=True,
    rnn_size=8,
    obs_scale=255.0,
    normalization="clipped",
    actor_critic_share_weights=True,
)
FLAGS = {
    "train_for_env_steps": 10**6,
    "rollout": STEPS,
    "recurrence": STEPS,
    "batch_size": STEPS * WIDTH,
    "num_batches_per_epoch": 1,
    "num_epochs": 1,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "reward_scale": 2.0,
    "reward_clip": 2.5,
    "ppo_clip_value": 0.3,
    "exploration_loss_coeff": 0.1,
    "ppo_clip_ratio": 0.1,
    "kl_loss_coeff": 0.3,
    "learning_rate": 0.01,
    "adam_eps": 1e-3,
    "max_grad_norm": 0.5,
}
OPTIMIZER = config_with(**FLAGS).optimizer


def make_learner(device="cpu", ranks=ALONE, compiler=EAGER, **flags):
    torch.manual_seed(1)
    config = config_with(**vars(MODEL) | FLAGS | flags)
    context = AlgorithmContext(torch.device(device), frames_per_step=4, ranks=ranks, compiler=compiler)
    return PPO(ActorCritic(SPEC, config.model), config, context)


def random_batch(seed=0, state_size=8):
    torch.manual_seed(seed)
    steps = (STEPS, WIDTH)
    terminated, truncated = torch.rand(steps) < 0.15, torch.zeros(steps, dtype=torch.bool)
    terminated[1, 2], truncated[1, 2] = False, True
    rows = Trajectories(
        obs={"obs": torch.randint(0, 256, (STEPS + 1, WIDTH, 36, 44, 3), dtype=torch.uint8)},
        states=torch.randn(STEPS + 1, WIDTH, state_size),
        episode_starts=torch.cat([torch.zeros(1, WIDTH, dtype=torch.bool), terminated | truncated]),
        idle=torch.zeros(STEPS + 1, WIDTH, dtype=torch.bool),
        actions=torch.randint(0, 3, (*steps, 1)).float(),
        action_parameters=0.3 * torch.randn(*steps, 3),
        values=torch.randn(steps),
        policy_ids=torch.zeros(steps, dtype=torch.long),
        policy_versions=torch.zeros(steps, dtype=torch.long),
        rewards=torch.randn(steps),
        terminated=terminated,
        truncated=truncated,
        valid=torch.ones(steps, dtype=torch.bool),
        agent_ids=torch.arange(WIDTH).repeat(STEPS, 1),
    )
    final = {"obs": torch.randint(0, 256, (1, 36, 44, 3), dtype=torch.uint8)}
    return Batch(rows, final, torch.tensor([1]), torch.tensor([2]))


def packed(learner):
    return FORMAT.pack(learner.model, learner.optimizer, learner.train_step, learner.env_steps, 0.0)
