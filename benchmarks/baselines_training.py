"""Train Stable-Baselines3 on a workload, given as JSON. `speed.py` runs this in that library's virtual environment.

It steps our own envs. It is spared the running statistics of images and of returns, and on Doom it has an LSTM where
the others have a GRU, because it offers nothing else.
"""

import functools
import json
import sys

import gymnasium as gym
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from sf_envs import atari, doom

LAST_CONVOLUTION = {"convnet_simple": (128, 3, 2), "convnet_atari": (64, 3, 1)}
ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "tanh": nn.Tanh}


class SharedEncoder(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box, flags: dict) -> None:
        if len(space.shape) == 1:
            sizes = [space.shape[0], *flags["encoder_mlp_layers"]]
            layers = [nn.Linear(*pair) for pair in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
        else:
            last = nn.Conv2d(64, *LAST_CONVOLUTION[flags["encoder_conv_architecture"]])
            layers = [nn.Conv2d(space.shape[0], 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Sequential(last, nn.Flatten())]
            size = nn.Sequential(*layers)(torch.zeros(1, *space.shape)).shape[1]
            layers.append(nn.Linear(size, flags["encoder_conv_mlp_layers"]))
        super().__init__(space, layers[-1].out_features)
        activation = ACTIVATIONS[flags["nonlinearity"]]
        self.layers = nn.Sequential(*(module for layer in layers for module in (layer, activation())))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


def make_env(name: str) -> gym.Env:
    for family in (doom.FAMILY, atari.FAMILY):
        if name in family.names:
            return family.make(name, family.options(), None)
    return gym.make({"mujoco_ant": "Ant-v4"}.get(name, name), disable_env_checker=True)


def main(flags: dict) -> None:
    makers = [functools.partial(make_env, flags["env"])] * flags["envs"]
    envs = SubprocVecEnv(makers, "fork") if flags["processes"] else DummyVecEnv(makers)
    has_images = len(envs.observation_space.shape) > 1
    frameskip = 4 if has_images else 1
    torch.set_num_threads(flags["threads"])

    policy = {"features_extractor_class": SharedEncoder, "features_extractor_kwargs": {"flags": flags}, "net_arch": []}
    if flags["use_rnn"]:
        policy |= {"lstm_hidden_size": flags["rnn_size"], "shared_lstm": True, "enable_critic_lstm": False}
    agent = (RecurrentPPO if flags["use_rnn"] else PPO)(
        "MlpLstmPolicy" if flags["use_rnn"] else "MlpPolicy",
        envs if has_images else VecNormalize(envs, norm_reward=False),
        learning_rate=flags.get("learning_rate", 3e-4),
        n_steps=flags["rollout"],
        batch_size=flags["batch_size"],
        n_epochs=flags["num_epochs"],
        policy_kwargs=policy,
        device="cuda" if flags["device"] == "gpu" else "cpu",
    )
    with SummaryWriter("train_dir/default_experiment/.summary/0") as writer:
        while agent.num_timesteps * frameskip < flags["train_for_env_steps"]:
            agent.learn(1, reset_num_timesteps=False)  # one rollout and its update
            for tag in ("perf/_fps", "train/loss"):  # only their times and steps are read
                writer.add_scalar(tag, 0, agent.num_timesteps * frameskip)
    envs.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
