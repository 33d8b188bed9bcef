"""The contents of a checkpoint: Sample Factory's dict, names and layouts, plus a version and the spaces."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.actor_critic import ActorCritic

FORMAT_VERSION = 1
NO_BEST = -1e9

# Our name, as a pattern, and the name on disk. {key} is the observation's key and {encoder} its encoder's name.
NAMES_ON_DISK = {
    r"encoders\.\d+\.normalizer\.(.+)": "obs_normalizer.running_mean_std.running_mean_std.{key}.{0}",
    r"encoders\.\d+\.convolutions\.(.+)": "encoder.{encoder}.enc.conv_head.{0}",
    r"encoders\.\d+\.head\.(.+)": "encoder.{encoder}.enc.mlp_layers.{0}",
    r"encoders\.\d+\.layers\.(.+)": "encoder.{encoder}.mlp_head.{0}",
    r"core\.(.+)": "core.core.{0}_l0",
    r"value_head\.(.+)": "critic_linear.{0}",
    r"policy_head\.(.+)": "action_parameterization.distribution_linear.{0}",
    r"(.+)": "{0}",
}

Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class CheckpointFormat:
    spec: EnvSpec
    encoder_names: Mapping[str, str]

    def pack(
        self, model: ActorCritic, optimizer: torch.optim.Optimizer, train_step: int, env_steps: int, best: float
    ) -> Checkpoint:
        """Only plain values and dense CPU tensors, so that it loads anywhere with `weights_only=True`."""
        weights = {}
        for name, tensor in model.state_dict().items():
            weights[self._name_on_disk(name)] = _dense(tensor.permute(2, 0, 1) if _is_image(name, tensor) else tensor)
        optimizer_state = optimizer.state_dict()
        moments = {
            index: {name: _dense(tensor) for name, tensor in state.items()}
            for index, state in optimizer_state["state"].items()
        }
        groups = [{**group, "fused": None} for group in optimizer_state["param_groups"]]
        return {
            "train_step": train_step,
            "env_steps": env_steps,
            "best_performance": best,
            "model": weights,
            "optimizer": {"state": moments, "param_groups": groups},
            "curr_lr": float(optimizer.param_groups[0]["lr"]),
            "format_version": FORMAT_VERSION,
            "spaces": self.spec.to_plain(),
        }

    def restore_model(self, checkpoint: Checkpoint, model: ActorCritic) -> None:
        stored, weights, misfits = dict(checkpoint["model"]), {}, []
        for name, ours in model.state_dict().items():
            on_disk = self._name_on_disk(name)
            wanted = ours.permute(2, 0, 1).shape if _is_image(name, ours) else ours.shape
            tensor = stored.pop(on_disk, None)
            if tensor is None:
                misfits.append(f"{on_disk} is missing")
            elif tensor.shape != wanted:
                misfits.append(f"{on_disk} is {list(tensor.shape)}, not {list(wanted)}")
            else:
                weights[name] = tensor.permute(1, 2, 0) if _is_image(name, ours) else tensor
        misfits += [f"{name} has no place" for name in stored]
        if misfits:
            more = f"; and {len(misfits) - 3} more" if len(misfits) > 3 else ""
            raise UsageError(
                f"The checkpoint does not fit this env and model: {'; '.join(misfits[:3])}{more}. "
                "Use the env and model flags that it was trained with, or another --experiment."
            )
        model.load_state_dict(weights)

    def restore_optimizer(self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> None:
        """Restores the moments only: the learning rate and the other settings come from the config."""
        current = optimizer.state_dict()
        parameters = optimizer.param_groups[0]["params"]
        current["state"] = {
            # The fused optimiser walks memory in order, so a moment must be laid out as its parameter is.
            index: {
                name: value if name == "step" else torch.empty_like(parameters[index]).copy_(value)
                for name, value in state.items()
            }
            for index, state in checkpoint.get("optimizer", {}).get("state", {}).items()
        }
        optimizer.load_state_dict(current)

    def _name_on_disk(self, name: str) -> str:
        key = self.spec.observations.fields[int(name.split(".")[1])].key if name.startswith("encoders.") else ""
        encoder = self.encoder_names.get(key, f"encoders.{key}")
        matches = ((re.fullmatch(pattern, name), template) for pattern, template in NAMES_ON_DISK.items())
        return next(template.format(match[1], key=key, encoder=encoder) for match, template in matches if match)


def _is_image(name: str, tensor: Tensor) -> bool:
    """Image statistics are channels last in memory and channels first on disk."""
    return ".normalizer." in name and tensor.dim() == 3


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
