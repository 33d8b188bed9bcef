"""Settings that do not fit the env or each other, and flags that can do nothing in a job."""

from collections.abc import Iterator

from sf_core.config import sample_factory
from sf_core.config.algorithm import AlgorithmSpec, Unused
from sf_core.config.flags import evaluation_flags, flags_of, without_unused
from sf_core.config.sections import Config, CudaConfig, ModelConfig, PbtConfig, WandbConfig
from sf_core.envs.spaces import require_keys
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models.encoders import MEASUREMENTS_KEY
from sf_core.sampling.matchmaker import PolicyMapping
from sf_core.settings.algorithms import ALGORITHMS
from sf_core.settings.identity import defining_flags
from sf_core.settings.loading import Settings
from sf_core.settings.resolve import Layer
from sf_core.training.job import Job

IMAGE_FLAGS = "encoder_conv_architecture encoder_conv_mlp_layers"
RNN_FLAGS = "rnn_type rnn_size rnn_num_layers attention_window fused_rnn"
INITIAL_FLAGS = "policy_initialization policy_init_gain initial_stddev policy_head_gain value_head_gain"
GAUSSIAN_FLAGS = "adaptive_stddev initial_stddev continuous_tanh_scale noise_correlation noise_correlation_steps"
HEAD_FLAGS = "rnn_skip decoder_mlp_layers actor_critic_share_weights adaptive_stddev continuous_tanh_scale"


def check_observation_keys(config: ModelConfig, spec: EnvSpec) -> None:
    """Raise UsageError if a flag names an observation that the env does not have."""
    fields = [each for kind in spec.kinds for each in kind.observations.fields]
    keys = dict.fromkeys(each.key for each in fields)
    if unknown := [key for key in config.normalize_input_keys or () if key not in keys]:
        raise UsageError(
            f"--normalize_input_keys names {unknown[0]!r}, which is not observed. Choose from: {' '.join(keys)}."
        )
    grids = dict.fromkeys(each.key for each in fields if each.may_be_grid)
    if unknown := [key for key in config.grid_keys if key not in grids]:
        remedy = f"Choose from: {' '.join(grids)}." if grids else "Leave it out."
        raise UsageError(f"--grid_keys names {unknown[0]!r}, which is not an observed array of integers. {remedy}")
    require_keys("critic_obs_keys", config.critic_obs_keys, *(kind.observation_space for kind in spec.kinds))


def check_policies(config: Config, mapping: PolicyMapping) -> None:
    """Raise UsageError if a feature does not suit the policies and the agents that they play."""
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


def refuse_unused_flags(job: Job, settings: Settings) -> None:
    """Raise UsageError if a given flag asks for an experiment that is not the one that would run.

    It does not if its value is a default or the stored one, or if the flag that turns it off was given too. Nor in a
    command for Sample Factory, which takes every flag in every run.
    """
    if job.config.run.preset == sample_factory.PRESET:
        return
    resolved = settings.resolved
    values = job.config.flat()
    defining = defining_flags(settings.family.options)
    for name, unused in sorted(unused_flags(job, resolved.algorithm).items()):
        if name not in defining or resolved.origin(name) <= Layer.STORED or unused.switch in resolved.given:
            continue
        if values[name] not in resolved.values_up_to(Layer.STORED, name):
            remedy = "Or leave it out." if ". " in unused.reason else "Leave it out."
            raise UsageError(f"--{name} would have no effect, because {unused.reason}. {remedy}")


def warn_of_unused_flags(job: Job, settings: Settings) -> None:
    """Warn of each given flag that has no effect, and was not refused."""
    reasons = {name: unused.reason for name, unused in unused_flags(job, settings.resolved.algorithm).items()}
    without_unused(dict.fromkeys(settings.resolved.given), reasons)


def unused_flags(job: Job, algorithm: AlgorithmSpec) -> dict[str, Unused]:
    """Return the flags that have no effect in this job. Of several reasons, the last is given."""
    found = [*_of_the_run(job), *_of_the_model(job), *job.algorithm.unused_flags(job.config)]
    for other in ALGORITHMS:
        if other is not algorithm:
            reason = f"it belongs to {other.short_name}. Use --algo={other.short_name}"
            found.append(Unused(_names_in(*other.sections), reason))
    return {name: unused for unused in found for name in unused.names.split()}


def _names_in(*sections: type, but: str = "") -> str:
    return " ".join(name for name in flags_of(*sections) if name != but)


def _of_the_run(job: Job) -> Iterator[Unused]:
    config = job.config
    if not config.pbt.with_pbt:
        yield Unused(_names_in(PbtConfig, but="with_pbt"), "--with_pbt is off", switch="with_pbt")
    if not config.wandb.with_wandb:
        yield Unused(_names_in(WandbConfig, but="with_wandb"), "--with_wandb is off")
    if not job.mapping.pool:
        names = "self_play_share self_play_pool self_play_period_env_steps"
        yield Unused(names, "--self_play is off", switch="self_play")
    if not job.spec.agents or job.mapping.policies == 1:
        yield Unused("pbt_mix_policies_in_one_env", "no env has several policies")
    if not job.layout.inference_workers:
        names = "policy_workers_per_policy inference_gpus" + ("" if job.is_on_device else " cuda_graphs")
        yield Unused(names, "inference is inline. Add --inference=worker")
    if job.is_on_device:
        names = "num_batches_to_accumulate overlap_copies set_workers_cpu_affinity"
        yield Unused(names, "the simulator and the learner take turns in one process")
    if not config.layout.async_rl:
        yield Unused("num_batches_to_accumulate", "synchronous training has no backlog")
        yield Unused("overlap_copies", "synchronous training has no next batch to upload")
    if job.rank.size > 1:
        yield Unused("cuda_graph_updates", "the exchanges between ranks cannot be captured")
    else:
        yield Unused("rank_timeout_sec", "there is one rank. Start several with torchrun")
    if job.policies[0].learner_model.device.type == "cpu":
        yield Unused(_names_in(CudaConfig), "this run uses no GPU")
    if not getattr(config.env_options, "envpool", False):
        yield Unused("envpool_num_threads envpool_thread_affinity_offset", "--envpool is off", switch="envpool")
    if config.layout.serial_mode:
        yield Unused("default_niceness transport", "a serial run starts no process")
        yield Unused("heartbeat_reporting_interval", "no other process watches a serial run")
    if not config.recovery.max_restarts:
        yield Unused("restart_window_sec", "--max_restarts is 0")
    if not config.noise.noise_correlation:
        yield Unused("noise_correlation_steps", "--noise_correlation is 0", switch="noise_correlation")
    if not config.optimizer.adapts_to_kl:
        names = "lr_schedule_kl_threshold lr_adaptive_min lr_adaptive_max"
        yield Unused(names, "--lr_schedule is not an adaptive one", switch="lr_schedule")
    if config.evaluation.eval_every_env_steps:
        yield Unused("save_best_every_sec", "evaluation chooses the best checkpoint")
    else:
        names = " ".join(["eval_episodes", "eval_env", *evaluation_flags(type(config.env_options))])
        yield Unused(names, "--eval_every_env_steps is not set")


def _of_the_model(job: Job) -> Iterator[Unused]:
    config = job.config.model
    policy = job.policies[0]
    images = [each.is_image for kind in job.spec.kinds for each in kind.fields]
    if not any(images):
        yield Unused(IMAGE_FLAGS, "no observation is an image")
    if all(images):
        yield Unused("encoder_mlp_layers", "every observation is an image. See --encoder_conv_mlp_layers")
    if all(sum(not each.is_image for each in kind.fields) < 2 for kind in job.spec.kinds):
        yield Unused("encoder_per_key", "the model reads fewer than two vectors")
    if config.rnn_type == "attention":
        yield Unused("fused_rnn", "the attention core has no cell")
    else:
        yield Unused("attention_window", "--rnn_type is not attention", switch="rnn_type")
    if not config.use_rnn:
        yield Unused(RNN_FLAGS, "there is no RNN. Add --use_rnn", switch="use_rnn")
    if not policy.learner_model.template.state_size:
        yield Unused("rnn_skip", "there is no RNN. Add --use_rnn", switch="use_rnn")
    if not config.normalize_input:
        yield Unused("normalize_input_keys", "--normalize_input is off", switch="normalize_input")
    if all(each.key != MEASUREMENTS_KEY for each in job.spec.fields):
        yield Unused("measurement_mlp_layers", "no observation is called 'measurements'")
    if config.policy_initialization == "torch_default":
        yield Unused("policy_init_gain", "PyTorch's first weights are kept")
    if config.adaptive_stddev:
        yield Unused("continuous_tanh_scale", "--adaptive_stddev is on", switch="adaptive_stddev")
    if not job.spec.has_box_actions:
        yield Unused(f"{GAUSSIAN_FLAGS} rescale_actions squash_actions", "no action is a Box")
    if policy.start.warm_start and not policy.start.new_layers:
        yield Unused(INITIAL_FLAGS, "the weights come from a checkpoint")

    custom = policy.learner_model.custom.value
    if custom.encoder or custom.model:
        yield Unused(f"{IMAGE_FLAGS} encoder_mlp_layers encoder_per_key", "the encoder is your own")
    if custom.core or custom.model:
        yield Unused(f"use_rnn {RNN_FLAGS}", "the core is your own")
    if custom.model:
        yield Unused(f"{HEAD_FLAGS} {INITIAL_FLAGS} nonlinearity precision", "the model is your own")
