"""Bringing stored settings up to date. No other module knows what earlier releases, or Sample Factory, wrote.

When a new flag's default is not what earlier runs did, add a function to `UPGRADES` that fills in what they did. That
raises the version, so a new default never changes a stored agent.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sf_core.config import sample_factory
from sf_core.config.flags import flags_of
from sf_core.envs.family import EnvFamily
from sf_core.envs.registry import family_of
from sf_core.errors import UsageError
from sf_core.settings.algorithms import training_flags
from sf_core.storage.folder import CODE_KEY, IDENTITY_KEY

VERSION_KEY = "config_version"

# A config of version 1 may lack any of these flags, and its run then behaved as this value says.
ABSENT_FROM_VERSION_1 = {
    "critic_warmup_env_steps": 0,
    "replace_normalizers": False,
    "rnn_skip": False,
    "actor_critic_share_weights": True,
    "adaptive_stddev": True,
    "rescale_actions": False,
    "squash_actions": False,
    "critic_obs_keys": (),
    "grid_keys": (),
    "recompute_values": False,
    "kl_loss_coeff": 0.0,
    "balance_loss_coeff": 0.0,
    "entropy_floor": 0.0,
    "noise_correlation": 0.0,
    "intrinsic_reward": "off",
    "summary_every_env_steps": 0,
    "eval_deterministic": False,
}
# Version 2 had none of these flags of the model, and neither had a checkpoint of its time.
ABSENT_FROM_VERSION_2 = {
    "normalization": "clipped",
    "encoder_per_key": True,
    "use_last_action": False,
    "use_last_reward": False,
}


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    config = ABSENT_FROM_VERSION_1 | upgraded_flags(saved)
    # --algo could be any label for PPO, and a config from before SAC has none of SAC's flags.
    is_sac = "updates_per_step" in saved and str(saved.get("algo")).upper() == "SAC"
    config["algo"] = "SAC" if is_sac else "APPO"
    # Before runs stored an identity, the signature that a report reads told one env from another.
    signatures = saved.get(CODE_KEY)
    if isinstance(signatures, dict) and "env" in signatures and IDENTITY_KEY not in saved:
        config[IDENTITY_KEY] = {"env": signatures["env"]}
    return config


def _from_version_2(saved: dict[str, Any]) -> dict[str, Any]:
    return {"reward_clip": 1000.0} | saved | ABSENT_FROM_VERSION_2


def _from_version_3(saved: dict[str, Any]) -> dict[str, Any]:
    return {"balance_information": 0.0} | saved


UPGRADES = (_from_version_1, _from_version_2, _from_version_3)
CONFIG_VERSION = len(UPGRADES) + 1


def upgraded_config(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the contents of the config.json at `path` as this release would have written them."""
    version = saved.get(VERSION_KEY, 1)
    if type(version) is not int or not 1 <= version <= CONFIG_VERSION:
        raise UsageError(
            f"{path} has {VERSION_KEY} {version!r:.20}, and this release reads up to {CONFIG_VERSION}. "
            "Upgrade sample-forge."
        )
    env = str(saved.get("env"))
    family = family_of(env)
    config = dict(saved)
    if "algo" in saved and "versions" not in saved and VERSION_KEY not in saved:
        config = _from_sample_factory(config, family, env)
    for upgrade in UPGRADES[version - 1 :]:
        config = upgrade(config)
    # A family may come from another package, so its flags say for themselves what runs did before they existed.
    earlier = {name: each.before for name, each in flags_of(family.options).items() if each.before is not None}
    return earlier | config | {VERSION_KEY: CONFIG_VERSION}


def _from_sample_factory(saved: dict[str, Any], family: EnvFamily, env: str) -> dict[str, Any]:
    """Convert a config that Sample Factory saved to version 1, taking what it lacks from that tool's defaults."""
    preset = family.defaults_under(sample_factory.PRESET, env, family.options())
    our_flags = training_flags(family.options)
    # A key that only we have as a flag is a script's own, and merely spelled like ours.
    kept = {name: value for name, value in saved.items() if name in preset or name not in our_flags}
    return {**preset, **kept, "preset": sample_factory.PRESET}


def upgraded_flags(stored: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Rename or drop the flags of earlier releases that a run, a search or a config file holds."""
    flags = dict(stored)
    flags.pop(f"{prefix}fused_optimizer", None)
    if flags.pop(f"{prefix}native", True) is False:
        flags.setdefault(f"{prefix}compile", "off")
    return flags


def flags_of_bare_weights(path: Path) -> dict[str, Any]:
    """Return what a checkpoint that has been parted from its config says of its model."""
    from sf_core.storage.checkpoints import open_checkpoint

    return model_flags_of(open_checkpoint(path))


def model_flags_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags of the model that a checkpoint stores, and those that its age implies."""
    from sf_core.storage.checkpoint_format import CHOSEN_MODEL_FLAGS

    stored = checkpoint.get("model_flags", {})
    return ABSENT_FROM_VERSION_2 | {name: stored[name] for name in CHOSEN_MODEL_FLAGS if name in stored}
