"""Settings that do not fit the env or each other, and flags that can do nothing in a job."""

import re
from collections.abc import Iterator

from sf_core.config import sample_factory
from sf_core.config.flags import flags_of
from sf_core.config.sections import CONVNET_FLAGS, Config, CudaConfig, PbtConfig, WandbConfig
from sf_core.envs.spaces import require_keys
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.encoders import MEASUREMENTS_KEY
from sf_core.sampling.matchmaker import PolicyMapping
from sf_core.settings.identity import defining_flags
from sf_core.settings.loading import Settings
from sf_core.settings.resolve import inherited
from sf_core.training.job import Job

IMAGE_FLAGS = " ".join(CONVNET_FLAGS)
RNN_FLAGS = "rnn_type rnn_size rnn_num_layers attention_window fused_rnn"
INITIAL_FLAGS = "policy_initialization policy_init_gain initial_stddev policy_head_gain value_head_gain"
GAUSSIAN_FLAGS = "adaptive_stddev initial_stddev noise_correlation noise_correlation_steps"
HEAD_FLAGS = "rnn_skip decoder_mlp_layers actor_critic_share_weights adaptive_stddev continuous_tanh_scale"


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


def unused_flags(job: Job) -> dict[str, str]:
    reasons = {name: why for unused, names, why in _conditions(job) if unused for name in names.split()}
    return reasons | job.algorithm.unused_flags(job.config)


def refuse_unused_flags(job: Job, settings: Settings) -> None:
    """Raise UsageError if a typed flag asks for an experiment that is not the one that would run.

    It does not if its value is the default or the saved one, or if the flag that turns it off was typed too. Nor in a
    command for Sample Factory, which takes every flag in every run.
    """
    flags, values, typed = defining_flags(settings.family.options), job.config.flat(), settings.typed
    usual = {name: settings.defaults.get(name, flag.default) for name, flag in flags.items()}
    saved = inherited(settings.saved, flags)
    for name, reason in sorted(unused_flags(job).items()):
        if name not in typed or name not in flags or job.config.run.preset == sample_factory.PRESET:
            continue
        is_turned_off = any(switch in typed for switch in re.findall(r"--(\w+)", reason.partition(". See")[0]))
        if not is_turned_off and values[name] not in (usual[name], saved.get(name, usual[name])):
            remedy = "Or leave it out." if ". " in reason else "Leave it out."
            raise UsageError(f"--{name} would have no effect, because {reason}. {remedy}")


def _conditions(job: Job) -> Iterator[tuple[bool, str, str]]:
    """Yield whether some flags have no effect in this job, their names, and why. A later reason wins."""
    config, spec, first = job.config, job.spec, job.policies[0]
    custom = first.learner_model.custom.value
    images = [field.is_image for kind in spec.kinds for field in kind.observations.fields]
    yield not config.pbt.with_pbt, " ".join(flags_of(PbtConfig).keys() - {"with_pbt"}), "--with_pbt is off"
    yield not config.wandb.with_wandb, " ".join(flags_of(WandbConfig).keys() - {"with_wandb"}), "--with_wandb is off"
    yield not job.mapping.pool, "self_play_share self_play_pool self_play_period_env_steps", "--self_play is off"
    yield not spec.agents or job.mapping.policies == 1, "pbt_mix_policies_in_one_env", "no env has several policies"
    yield not job.layout.inference_workers, "policy_workers_per_policy", "inference is inline. Add --inference=worker"
    yield not config.layout.async_rl, "num_batches_to_accumulate", "synchronous training has no backlog"
    on_cpu = first.learner_model.device.type == "cpu"
    yield not job.layout.inference_workers, "cuda_graphs inference_gpus", "inference is inline. Add --inference=worker"
    yield not config.layout.async_rl, "overlap_copies", "synchronous training has no next batch to upload"
    yield job.rank.size > 1, "cuda_graph_updates", "the exchanges between ranks cannot be captured"
    yield True, "fused_optimizer", "there is only one optimiser step"
    yield on_cpu, " ".join(flags_of(CudaConfig)), "this run uses no GPU"
    yield not any(images), IMAGE_FLAGS, "no observation is an image"
    yield all(images), "encoder_mlp_layers", "every observation is an image. See --encoder_conv_mlp_layers"
    attends, exploration = config.model.rnn_type == "attention", config.exploration
    yield attends, "fused_rnn", "the attention core has no cell"
    yield not attends, "attention_window", "--rnn_type is not attention"
    yield not exploration.entropy_floor, "entropy_floor_env_steps", "--entropy_floor is 0"
    yield not exploration.noise_correlation, "noise_correlation_steps", "--noise_correlation is 0"
    yield exploration.intrinsic_reward == "off", "intrinsic_reward_coeff", "--intrinsic_reward is off"
    yield not config.model.use_rnn, RNN_FLAGS, "there is no RNN. Add --use_rnn"
    yield not first.learner_model.template.state_size, "rnn_skip", "there is no RNN. Add --use_rnn"
    yield not config.loss.balance_loss_coeff, "balance_env_steps", "--balance_loss_coeff is 0"
    yield not config.loss.with_vtrace, "vtrace_rho vtrace_c", "--with_vtrace is off"
    yield config.loss.with_vtrace, "gae_lambda recompute_values", "--with_vtrace takes its place"
    yield not config.model.normalize_input, "normalize_input_keys", "--normalize_input is off"
    yield MEASUREMENTS_KEY not in spec.inputs, "measurement_mlp_layers", "no observation is called 'measurements'"
    yield config.model.policy_initialization == "torch_default", "policy_init_gain", "PyTorch's first weights are kept"
    yield config.model.adaptive_stddev, "continuous_tanh_scale", "--adaptive_stddev is on"
    yield (
        not spec.has_box_actions,
        f"{GAUSSIAN_FLAGS} rescale_actions squash_actions continuous_tanh_scale",
        "no action is a Box",
    )
    pooled = getattr(config.env_options, "envpool", False)
    yield not pooled, "envpool_num_threads envpool_thread_affinity_offset", "--envpool is off"
    yield config.layout.serial_mode, "default_niceness transport", "a serial run starts no process"
    yield bool(first.start.warm_start), INITIAL_FLAGS, "the weights come from a checkpoint"
    yield config.layout.serial_mode, "heartbeat_reporting_interval", "no other process watches a serial run"
    yield not config.recovery.max_restarts, "restart_window_sec", "--max_restarts is 0"
    yield job.rank.size == 1, "rank_timeout_sec", "there is one rank. Start several with torchrun"
    adaptive = "lr_schedule_kl_threshold lr_adaptive_min lr_adaptive_max"
    yield not config.optimizer.adapts_to_kl, adaptive, "--lr_schedule is not an adaptive one"
    evaluating = "eval_episodes eval_env eval_env_kwargs"
    yield not config.evaluation.eval_every_env_steps, evaluating, "--eval_every_env_steps is not set"
    yield config.evaluation.eval_every_env_steps > 0, "save_best_every_sec", "evaluation chooses the best checkpoint"
    yield bool(custom.encoder or custom.model), f"{IMAGE_FLAGS} encoder_mlp_layers", "the encoder is your own"
    yield bool(custom.core or custom.model), f"use_rnn {RNN_FLAGS}", "the core is your own"
    yield bool(custom.model), f"{HEAD_FLAGS} {INITIAL_FLAGS} nonlinearity precision", "the model is your own"
