"""The contents of a checkpoint: Sample Factory's dict, names and layouts, plus a version and the spaces."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sf_core.envs.spec import EnvSpec, check_meanings
from sf_core.errors import UsageError
from sf_core.learning.optimizers import Adam
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.encoders import ResidualBlock
from sf_core.models.network import StandardNetwork

FORMAT_VERSION = 1
NO_BEST = -sys.float_info.max
# The weights depend on these flags, which the defaults may choose. They are stored in case the config is lost.
CHOSEN_MODEL_FLAGS = (
    "nonlinearity",
    "rnn_type",
    "rnn_size",
    "actor_critic_share_weights",
    "grid_keys",
    "encoder_mlp_layers",
    "adaptive_stddev",
    "squash_actions",
    "critic_obs_keys",
    "normalization",
    "encoder_per_key",
    "decoder_mlp_layers",
    "use_last_action",
    "use_last_reward",
)
# Every checkpoint has these entries, which only a population changes: PBT's hyperparameters and the Elo rating.
FIRST_FEATURE_STATE: dict[str, Any] = {"tuning": {}, "rating": 1000.0}

# Our name, as a pattern, and the name on disk. {key} is the observation's key and {encoder} its encoder's name.
# {role} is actor_ or critic_ where they share no weights. {enc} is a level that only plain convnets have, and {mlp}
# one that a vector's encoder lacks if its family names it.
_TRUNK = r"network\.trunks\.(?P<trunk>\d)"
_FIELD = rf"(?P<owner>{_TRUNK}\.encoder\.fields\.\d+)"
NAMES_ON_DISK = {
    r"obs_normalizers\.(?P<field>\d+)": "obs_normalizer.running_mean_std.running_mean_std.{key}.{rest}",
    rf"{_FIELD}\.convolutions\.(?P<layer>\d+)\.branch": (
        "{role}encoder.{encoder}.conv_head.{layer}.res_block_core.{rest}"
    ),
    rf"{_FIELD}\.convolutions": "{role}encoder.{encoder}.{enc}conv_head.{rest}",
    rf"{_FIELD}\.head": "{role}encoder.{encoder}.{enc}mlp_layers.{rest}",
    rf"{_FIELD}\.layers": "{role}encoder.{encoder}.{mlp}{rest}",
    rf"{_TRUNK}\.core\.layers\.(?P<layer>\d+)": "{role}core.core.{rest}_l{layer}",
    rf"{_TRUNK}\.(?P<part>encoder|core)\.custom\.module": "{role}{part}.{rest}",
    r"network\.decoders\.(?P<trunk>\d)": "{role}decoder.mlp.{rest}",
    r"network\.privileged_critic": "privileged_critic.{rest}",
    r"network\.value_head": "critic_linear.{rest}",
    r"network\.policy_head\.linear": "action_parameterization.distribution_linear.{rest}",
    r"network\.policy_head": "action_parameterization.{rest}",
    r"network\.custom\.module": "model.{rest}",
    r"extra_head\.custom\.module": "extra_head.{rest}",
    r"returns_normalizer": "returns_normalizer.{rest}",
}
NORMALIZERS = "obs_normalizers."
POLICY_HEAD = "network.policy_head."

Checkpoint = dict[str, Any]


@dataclass(frozen=True)
class CheckpointFormat:
    """Converts between a model with its optimiser and the checkpoint dict.

    `encoder_names` maps an observation key to its encoder's name on disk, where the env family sets one.
    """

    spec: EnvSpec
    encoder_names: Mapping[str, str]

    def pack(self, model: ActorCritic, optimizer: Adam, train_step: int, env_steps: int, best: float) -> Checkpoint:
        """Build a checkpoint of plain values and dense CPU tensors, which loads anywhere with `weights_only=True`."""
        weights = {}
        on_disk = self._names_on_disk(model)
        for name, tensor in _stored_state(model).items():
            weights[on_disk[name]] = _dense(tensor)
        optimizer_state = optimizer.state_dict()
        moments = {
            index: {name: _dense(tensor) for name, tensor in state.items()}
            for index, state in optimizer_state["state"].items()
        }
        groups = optimizer_state["param_groups"]
        return {
            "train_step": train_step,
            "env_steps": env_steps,
            "best_performance": best,
            "model": weights,
            "optimizer": {"state": moments, "param_groups": groups},
            "curr_lr": groups[0]["lr"],
            "format_version": FORMAT_VERSION,
            "spaces": self.spec.to_plain(),
            "custom_parts": model.custom_parts,
            "model_flags": {name: getattr(model.config, name) for name in CHOSEN_MODEL_FLAGS},
        }

    def restore_model(self, checkpoint: Checkpoint, model: ActorCritic) -> None:
        """Load the checkpoint's weights into `model`, or raise a UsageError that says what does not fit."""
        trained_on = self._spec_of(checkpoint)
        if not trained_on.fits(self.spec):
            raise UsageError(f"The checkpoint is an agent for {trained_on}, but this env has {self.spec}.")
        check_meanings(trained_on, self.spec)
        weights, mismatches = self._matched(checkpoint, model)
        _require_none(list(mismatches.values()))
        _load(model, weights)

    def carry_over(self, checkpoint: Checkpoint, model: ActorCritic) -> list[str]:
        """Load the weights for a warm start, and return the names of the layers that keep their new weights instead.

        The env may have other actions, and observe more or less, if it has some observation in common.
        """
        trained_on = self._spec_of(checkpoint)
        weights, mismatches = self._matched(checkpoint, model)
        on_disk = self._names_on_disk(model)
        head = {name for name in on_disk if name.startswith(POLICY_HEAD)}
        then, now = ({(each.key, each.shape) for each in spec.observations.fields} for spec in (trained_on, self.spec))
        # Sample Factory's checkpoints have no spaces, so only the head's size tells.
        has_other_actions = (
            trained_on.actions.parts != self.spec.actions.parts or not trained_on.names_actions_alike(self.spec)
            if "spaces" in checkpoint
            else any(on_disk[name] in mismatches for name in head)
        )
        if not then & now or (then == now and not has_other_actions):
            self.restore_model(checkpoint, model)
            return []
        new_layers = {
            _layer_of(name) for name in on_disk if name not in weights or (has_other_actions and name in head)
        }
        kept = {name: tensor for name, tensor in weights.items() if _layer_of(name) not in new_layers}
        if not any(name in kept for name, _ in model.network.named_parameters("network")):
            _require_none(list(mismatches.values()))
        _load(model, kept)
        replaced = (
            "the policy head" if name in head else _layer_of(on_disk[name]) for name in on_disk if name not in kept
        )
        return list(dict.fromkeys(replaced))

    def restore_optimizer(self, checkpoint: Checkpoint, model: ActorCritic, optimizer: Adam) -> None:
        """Load the optimiser's moments. The learning rate and the other settings come from the config.

        The moments are numbered in the order of the stored weights, which a user's module may since have changed.
        """
        on_disk = self._names_on_disk(model)
        numbers = {id(each): index for index, each in enumerate(model.parameters())}
        number_of = {on_disk[name]: numbers[id(each)] for name, each in model.named_parameters(remove_duplicate=False)}
        order = list(dict.fromkeys(number_of[name] for name in checkpoint["model"] if name in number_of))
        try:
            state = checkpoint.get("optimizer", {}).get("state", {})
            optimizer.load_moments({order[index]: moments for index, moments in state.items()})
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            raise UsageError(
                "The checkpoint's optimiser state does not fit its model. Start a new run from it with --warm_start."
            ) from None

    def _spec_of(self, checkpoint: Checkpoint) -> EnvSpec:
        return EnvSpec.from_plain(checkpoint["spaces"]) if "spaces" in checkpoint else self.spec

    def _matched(self, checkpoint: Checkpoint, model: ActorCritic) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the stored weights that fit, by our names, and what is wrong with each other, by its name on disk."""
        self._check_same_parts(checkpoint, model)
        stored = dict(checkpoint["model"])
        weights = {}
        mismatches = {}
        names = self._names_on_disk(model)
        for name, ours in _stored_state(model).items():
            on_disk = names[name]
            tensor = stored.pop(on_disk, None)
            if tensor is None:
                mismatches[on_disk] = f"{on_disk} is missing"
            elif tensor.shape != ours.shape:
                mismatches[on_disk] = f"{on_disk} is {list(tensor.shape)}, not {list(ours.shape)}"
            else:
                weights[name] = tensor
        return weights, mismatches | {name: f"{name} has no place" for name in stored}

    def _check_same_parts(self, checkpoint: Checkpoint, model: ActorCritic) -> None:
        stored = checkpoint.get("custom_parts", model.custom_parts)  # Sample Factory's do not say
        if stored != model.custom_parts:
            parts = f"a custom {' and '.join(map(str, stored))}" if stored else "no custom part"
            raise UsageError(
                f"The checkpoint was trained with {parts}, and code is never stored in a run. "
                "Pass the same parts to train, load_policy or main."
            )

    def _names_on_disk(self, model: ActorCritic) -> dict[str, str]:
        """Map each key of `_stored_state` to its name in a checkpoint."""
        names = {}
        separate = isinstance(model.network, StandardNetwork) and len(model.network.trunks) > 1
        enc = "" if any(isinstance(module, ResidualBlock) for module in model.modules()) else "enc."
        fields = model.spec.fields
        for name in _stored_state(model):
            tried = ((re.fullmatch(rf"{ours}\.(?P<rest>.+)", name), theirs) for ours, theirs in NAMES_ON_DISK.items())
            found, template = next((match.groupdict(), template) for match, template in tried if match)
            field = fields[int(found.get("field", 0))]
            key = str(model.get_submodule(found["owner"]).key) if "owner" in found else field.key
            role = ("actor_", "critic_")[int(found.get("trunk", 0))] if separate else ""
            encoder = self.encoder_names.get(key, f"encoders.{key}")
            mlp = "" if key in self.encoder_names else "mlp_head."
            names[name] = template.format(**found, key=key, encoder=encoder, role=role, enc=enc, mlp=mlp)
        return names


def _layer_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _require_none(mismatches: list[str]) -> None:
    if mismatches:
        more = f"; and {len(mismatches) - 3} more" if len(mismatches) > 3 else ""
        raise UsageError(
            f"The checkpoint does not fit this env and model: {'; '.join(mismatches[:3])}{more}. "
            "Use the env and model flags that it was trained with."
        )


def _statistics_by_field(model: ActorCritic, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return views of the normalisers in a state dict as a checkpoint has them: by field, and channels first."""
    views = {}
    numbers = {group.key: number for number, group in enumerate(model.spec.groups)}
    for index, (key, group) in enumerate(model.group_of.items()):
        for statistic in model.normalizers[group.key].state_dict():
            tensor = state[f"{NORMALIZERS}{numbers[group.key]}.{statistic}"]
            view = tensor[..., group.columns[key]]
            views[f"{NORMALIZERS}{index}.{statistic}"] = view.permute(2, 0, 1) if view.dim() == 3 else view
    return views


def _stored_state(model: ActorCritic) -> dict[str, Tensor]:
    """Return the model's state dict in a checkpoint's layout. A field's elements all have the same count."""
    state = model.state_dict()
    views = _statistics_by_field(model, state)
    statistics = {name: view[:1] if name.endswith(".count") else view for name, view in views.items()}
    return statistics | {name: tensor for name, tensor in state.items() if not name.startswith(NORMALIZERS)}


def _load(model: ActorCritic, weights: Mapping[str, Tensor]) -> None:
    """Load some or all of what `_stored_state` gives."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items() if name.startswith(NORMALIZERS)}
    for name, view in _statistics_by_field(model, state).items():
        view.copy_(weights.get(name, view))
    others = {name: tensor for name, tensor in weights.items() if not name.startswith(NORMALIZERS)}
    model.load_state_dict(state | others, strict=False)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
