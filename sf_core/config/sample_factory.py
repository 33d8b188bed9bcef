"""Sample Factory's flags: their defaults there, their abbreviations, and those that have no purpose here."""

from collections.abc import Collection, Mapping

from sf_core.config.flags import without_unused
from sf_core.errors import UsageError

PRESET = "sample_factory"

# Its defaults for every flag that a run inherits, and for W&B. The last two rows are ours, set to what it does.
DEFAULTS: dict[str, object] = {
    **{"env": "", "seed": None, "train_for_env_steps": 10**10, "async_rl": True, "num_batches_to_accumulate": 2},
    **{"algo": "APPO", "eval_deterministic": False},
    **{"num_workers": None, "num_envs_per_worker": 2, "worker_num_splits": 2, "policy_workers_per_policy": 1},
    **{"set_workers_cpu_affinity": True, "decorrelate_envs_on_one_worker": True, "max_policy_lag": 1000},
    **{"batch_size": 1024, "num_batches_per_epoch": 1, "num_epochs": 1, "rollout": 32, "recurrence": -1},
    **{"shuffle_minibatches": False, "gamma": 0.99, "gae_lambda": 0.95, "reward_scale": 1.0, "reward_clip": 1000.0},
    **{"value_bootstrap": False, "normalize_returns": True, "value_loss_coeff": 0.5, "kl_loss_coeff": 0.0},
    **{"exploration_loss": "entropy", "exploration_loss_coeff": 0.003, "ppo_clip_ratio": 0.1, "ppo_clip_value": 1.0},
    **{"with_vtrace": False, "vtrace_rho": 1.0, "vtrace_c": 1.0, "optimizer": "adam", "max_grad_norm": 4.0},
    **{"adam_eps": 1e-6, "adam_beta1": 0.9, "adam_beta2": 0.999, "learning_rate": 1e-4, "lr_schedule": "constant"},
    **{"lr_schedule_kl_threshold": 0.008, "lr_adaptive_min": 1e-6, "lr_adaptive_max": 1e-2},
    **{"obs_subtract_mean": 0.0, "obs_scale": 1.0, "normalize_input": True, "normalize_input_keys": None},
    **{"experiment_summaries_interval": 10.0, "stats_avg": 100, "summaries_use_frameskip": True},
    **{"save_every_sec": 120.0, "keep_checkpoints": 2, "save_milestones_sec": -1.0, "save_best_every_sec": 5.0},
    **{"save_best_metric": "reward", "save_best_after": 100_000, "nonlinearity": "elu", "decoder_mlp_layers": ()},
    **{"encoder_mlp_layers": (512, 512), "encoder_conv_architecture": "convnet_simple"},
    **{"encoder_conv_mlp_layers": (512,), "use_rnn": True, "rnn_size": 512, "rnn_type": "gru", "rnn_num_layers": 1},
    **{"policy_initialization": "orthogonal", "policy_init_gain": 1.0, "actor_critic_share_weights": True},
    **{"adaptive_stddev": True, "continuous_tanh_scale": 0.0, "initial_stddev": 1.0},
    **{"with_pbt": False, "pbt_mix_policies_in_one_env": True, "pbt_target_objective": "true_objective"},
    **{"pbt_period_env_steps": 5_000_000, "pbt_start_mutation": 20_000_000, "pbt_replace_fraction": 0.3},
    **{"pbt_replace_reward_gap": 0.1, "pbt_replace_reward_gap_absolute": 1e-6, "pbt_optimize_gamma": False},
    **{"pbt_mutation_rate": 0.15, "pbt_perturb_min": 1.1, "pbt_perturb_max": 1.5, "num_policies": 1},
    **{"wandb_project": "sample_factory", "wandb_job_type": "SF"},
    **{"policy_head_gain": 1.0, "value_head_gain": 1.0, "rescale_actions": False, "recompute_values": False},
    **{"normalization": "clipped", "encoder_per_key": True, "use_last_action": False, "use_last_reward": False},
}

_REASONS = {
    "batched_sampling": "one sampler serves single and batched envs",
    "decorrelate_experience_max_seconds benchmark": "--decorrelate_envs_on_one_worker staggers the envs of all workers",
    "actor_worker_gpus": "every rollout worker sees every GPU",
    "force_envs_single_thread": "envs always get one thread",
    "heartbeat_interval": "heartbeats are sent twice a second",
    "flush_summaries_interval": "every point is flushed as it is written",
    "use_env_info_cache": "the env is tried afresh at each start",
    "env_gpu_actions env_gpu_observations": "an env that observes tensors gets its actions on the same device",
    "pixel_format": "an image's layout is read from its shape",
    "use_record_episode_statistics": "scores are always those of whole, unscaled episodes",
    "episode_counter": "no wrapper is added to an env",
    "env_frameskip": "this env sets its own frameskip",
    "env_framestack": "this env stacks no frames",
    "eval_env_frameskip": "the agent plays as it was trained, and Doom and Atari draw every frame regardless",
    "render_mode": "--no_render and --save_video choose what is shown",
    "start_bot_difficulty": "Sample Factory does not use it either",
    "num_agents": "this env sets its own number of agents",
    "num_humans": "no person can join a match",
}
NO_EFFECT = {name: reason for names, reason in _REASONS.items() for name in names.split()}
# Any other value asks for another experiment than the one that would run.
_ONLY = {"num_agents": ("1", "-1"), "num_humans": ("0",)}

_NOT_PASSED_ON = """experiment train_dir restart_behavior device serial_mode default_niceness log_to_file
    heartbeat_reporting_interval train_for_seconds load_checkpoint_kind fps no_render save_video video_frames video_name
    max_num_frames max_num_episodes push_to_hub hf_repository policy_index eval_deterministic train_script enjoy_script
    sample_env_episodes csv_folder_name num_bots timelimit res_w res_h wide_aspect_ratio record_to
    with_wandb wandb_user wandb_group wandb_tags wandb_dir"""
FLAG_NAMES = (*DEFAULTS, *NO_EFFECT, *_NOT_PASSED_ON.split())


def expand_prefix(prefix: str) -> str:
    """Expand a unique prefix of one of Sample Factory's flags, as its parser does. Return any other name unchanged.

    Only its fixed list is searched, so a flag that we add later cannot make a prefix ambiguous.
    """
    matches = [name for name in FLAG_NAMES if name.startswith(prefix)]
    return matches[0] if len(matches) == 1 else prefix


def without_unused_flags(typed: Mapping[str, object], in_use: Collection[str]) -> dict[str, object]:
    """Drop Sample Factory's flags that have no effect here, saying why for each.

    `in_use` are the flags of the env's family, which may give one a purpose. A value that asks for something
    unsupported raises UsageError.
    """
    reasons = {name: reason for name, reason in NO_EFFECT.items() if name not in in_use}
    for name in typed.keys() & reasons.keys() & _ONLY.keys():
        text = " ".join(map(str, value)) if isinstance(value := typed[name], list) else str(value)
        if text not in _ONLY[name]:
            raise UsageError(f"--{name}={text} is not supported: {reasons[name]}. Leave it out.")
    return without_unused(typed, reasons)
