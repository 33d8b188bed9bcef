"""Train Stable-Baselines3 or SBX on a workload, given as JSON. It runs in their virtual environments.

They step our own envs. They are spared the running statistics of images and of returns, and on Doom Stable-Baselines3
has an LSTM where the others have a GRU, because it offers nothing else. Nothing is imported that the work does not
need, since the time from launch is measured too.
"""

import functools
import importlib
import json
import sys

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from torch import nn
from torch.utils.tensorboard import SummaryWriter

LAST_CONVOLUTION = {"convnet_simple": (128, 3, 2), "convnet_atari": (64, 3, 1)}
ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "tanh": nn.Tanh}
MUJOCO_IDS = {"mujoco_ant": "Ant-v4", "mujoco_halfcheetah": "HalfCheetah-v4"}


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


class Progress(BaseCallback):
    """Marks the end of each update in TensorBoard's events, of which only the times and steps are read."""

    def __init__(self, writer: SummaryWriter, frameskip: int) -> None:
        super().__init__()
        self.writer, self.frameskip = writer, frameskip

    def _on_rollout_start(self) -> None:
        for tag in ("perf/_fps", "train/loss") if self.model.num_timesteps else ():
            self.writer.add_scalar(tag, 0, self.model.num_timesteps * self.frameskip)

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _on_step(self) -> bool:
        return True


def make_env(name: str) -> gym.Env:
    if name.startswith(("doom_", "atari_")):
        family = importlib.import_module(f"sf_envs.{name.partition('_')[0]}").FAMILY
        return family.make(name, family.options(), None)
    return gym.make(MUJOCO_IDS.get(name, name), disable_env_checker=True)


def policy_settings(flags: dict) -> dict:
    if not flags["actor_critic_share_weights"]:
        return {"net_arch": flags["encoder_mlp_layers"]}  # both libraries default to tanh
    policy = {"features_extractor_class": SharedEncoder, "features_extractor_kwargs": {"flags": flags}, "net_arch": []}
    if flags["use_rnn"]:
        policy |= {"lstm_hidden_size": flags["rnn_size"], "shared_lstm": True, "enable_critic_lstm": False}
    return policy


def main(flags: dict) -> None:
    makers = [functools.partial(make_env, flags["env"])] * flags["envs"]
    envs = SubprocVecEnv(makers, "fork") if flags["processes"] else DummyVecEnv(makers)
    has_images = len(envs.observation_space.shape) > 1
    frameskip = 4 if has_images else 1
    torch.set_num_threads(flags["threads"])

    if flags["use_rnn"]:
        algorithm = importlib.import_module("sb3_contrib").RecurrentPPO
    else:
        algorithm = importlib.import_module("sbx" if flags["tool"] == "SBX" else "stable_baselines3").PPO
    agent = algorithm(
        "MlpLstmPolicy" if flags["use_rnn"] else "MlpPolicy",
        envs if has_images else VecNormalize(envs, norm_reward=False),
        learning_rate=flags.get("learning_rate", 3e-4),
        n_steps=flags["rollout"],
        batch_size=flags["batch_size"],
        n_epochs=flags["num_epochs"],
        policy_kwargs=policy_settings(flags),
        device="cuda" if flags["device"] == "gpu" else "cpu",
    )
    with SummaryWriter("train_dir/default_experiment/.summary/0") as writer:
        agent.learn(flags["train_for_env_steps"] // frameskip, Progress(writer, frameskip))
    envs.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
