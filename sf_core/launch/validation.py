"""Settings that do not fit the env, or each other, in ways that show only once the env is known."""

from sf_core.config.sections import Config
from sf_core.envs.keys import require_keys
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.sampling.policy_mapping import PolicyMapping


def validate_config(config: Config, spec: EnvSpec, mapping: PolicyMapping) -> None:
    if config.loss.exploration_loss == "symmetric_kl" and spec.has_box_actions:
        raise UsageError("--exploration_loss=symmetric_kl needs discrete actions. Use --exploration_loss=entropy.")
    if config.loss.balance_loss_coeff and spec.has_box_actions:
        raise UsageError("--balance_loss_coeff needs discrete actions. Set it to 0.")
    keys = dict.fromkeys(field.key for kind in spec.kinds for field in kind.observations.fields)
    for key in set(config.model.normalize_input_keys or ()) - set(keys):
        raise UsageError(f"--normalize_input_keys names {key!r}, which is not observed. Choose from: {' '.join(keys)}.")
    grids = dict.fromkeys(field.key for kind in spec.kinds for field in kind.observations.fields if field.may_be_grid)
    for key in set(config.model.grid_keys) - set(grids):
        remedy = f"Choose from: {' '.join(grids)}." if grids else "Leave it out."
        raise UsageError(f"--grid_keys names {key!r}, which is not an observed array of integers. {remedy}")
    require_keys("critic_obs_keys", config.model.critic_obs_keys, *(kind.observation_space for kind in spec.kinds))

    if config.pbt.with_pbt and all(len(mapping.rivals(policy)) == 1 for policy in range(mapping.policies)):
        advice = "Map agents to lists, as AGENT=[0,1]" if config.policies.policy_mapping else "Raise --num_policies"
        raise UsageError(
            f"--with_pbt needs two policies or more that play the same agents. {advice}, or set it to False."
        )
    if config.layout.deterministic and (config.pbt.with_pbt or config.policies.self_play):
        raise UsageError("--with_pbt and --self_play swap weights at no fixed step. Leave out --deterministic.")
    if config.evaluation.eval_every_env_steps and mapping.has_roles:
        raise UsageError(
            "--eval_every_env_steps has one policy play every agent, and these play different ones. "
            "Leave it out, and run `sample-forge eval` beside the training."
        )


def check_enough_envs(mapping: PolicyMapping, games: int) -> None:
    if not mapping.mixes and games < (needed := max(map(len, mapping.candidates))):
        raise UsageError(f"{needed} policies need an env each, and there are {games}. Raise --num_envs_per_worker.")
