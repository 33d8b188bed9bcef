"""The first lines of a run: what will be trained, where, and which typed flags will do nothing."""

import logging
import textwrap
from collections.abc import Iterator

import torch

from sf_core.config.flags import flags_of
from sf_core.config.resolve import changes
from sf_core.config.sections import CudaConfig, PbtConfig, WandbConfig
from sf_core.experiment.settings import Settings
from sf_core.models.description import describe_model
from sf_core.models.encoders import MEASUREMENTS_KEY
from sf_core.runtime.cpus import Cpus
from sf_core.runtime.job import Job, ModelRecipe

log = logging.getLogger(__name__)

IMAGE_FLAGS = "encoder_conv_architecture encoder_conv_mlp_layers"
RNN_FLAGS = "rnn_type rnn_size rnn_num_layers"
INITIAL_FLAGS = "policy_initialization policy_init_gain initial_stddev policy_head_gain value_head_gain"
HEAD_FLAGS = "rnn_skip decoder_mlp_layers actor_critic_share_weights adaptive_stddev continuous_tanh_scale"


def announce(job: Job, settings: Settings) -> None:
    config, layout, spec, first = job.config, job.layout, job.spec, job.policies[0]
    if (rank := job.venue.rank).size > 1:
        where = f", on CPUs {' '.join(map(_span, layout.worker_cpus))}" if layout.worker_cpus else ""
        envs = _count(layout.num_workers * layout.num_envs_per_worker, "env")
        log.info(f"Rank {rank.index} of {rank.size}: {_place(first.learner_model)}, with {envs}{where}")
    if not rank.leads:
        return
    log.info("Training on %s, seed %s, in %s", config.run.env, config.run.seed, settings.folder.path)
    if first.start:
        log.info(f"Resuming from {first.start.path.name} at {first.env_steps:,} frames")
        for name, (_, old, new) in changes(config, settings.saved).items():
            log.info("  --%s changes from %s to %s", name, old, new)
    elif first.warm_start:
        log.info("Starting at 0 frames, with the weights of %s", first.warm_start)
    for line in _describe_policies(job):
        log.info(line)

    mode = "asynchronous" if config.layout.async_rl else "synchronous"
    threads = _count(layout.learner_threads, "thread")
    if config.layout.deterministic:
        mode += ", deterministic"
    elif layout.most_learner_threads > layout.learner_threads:
        threads += f" (up to {layout.most_learner_threads} while sampling is paused)"
    places = " and ".join(dict.fromkeys(_place(policy.learner_model) for policy in job.policies))
    log.info(
        f"Learner{'s' * (len(job.policies) > 1)}: {places}, {threads}, {mode}"
        + (", everything in one process" if config.layout.serial_mode else "")
    )
    where = _count(layout.inference_workers, "worker") if layout.inference_workers else "inline in each rollout worker"
    log.info(f"Inference: {' and '.join(map(_place, first.actor_models))}, {where}")
    pinned = f", pinned to CPUs {' '.join(map(_span, layout.worker_cpus))}" if layout.worker_cpus else ""
    width = f" of {spec.slots} {'agents' if spec.seats else 'slots'}" if spec.slots > 1 else ""
    log.info(
        f"Rollouts: {_count(layout.num_workers, 'worker')} x {_count(layout.num_envs_per_worker, 'env')}{width} "
        f"in {_count(layout.worker_num_splits, 'group')}{pinned}"
    )
    if (cpus := Cpus.detect()).usable < len(cpus.allowed):
        log.info(
            "A CPU quota allows %d of the %d CPUs, so the defaults are sized for that.", cpus.usable, len(cpus.allowed)
        )
    if "fast" in settings.family.presets and not (config.run.preset or first.start or first.warm_start):
        log.info("For a good agent much sooner, start a run with --preset=fast.")
    reasons = {name: why for idle, names, why in _idle_flags(job) if idle for name in names.split()}
    for name in sorted(reasons.keys() & settings.typed.keys()):
        log.warning("--%s has no effect, because %s.", name, reasons[name])


def _describe_policies(job: Job) -> Iterator[str]:
    roster = job.roster
    for index, policy in enumerate(job.policies):
        rivals, recipe = roster.rivals(index), policy.learner_model
        if index == rivals[0] and (job.spec.seats or roster.policies > 1):
            names = [seat.name for seat, own in zip(job.spec.seats, roster.candidates, strict=False) if index in own]
            who = f"Policy {index} plays" if len(rivals) == 1 else f"Policies {', '.join(map(str, rivals))} play"
            agents = f"agent{'s' * (len(names) > 1)} {textwrap.shorten(', '.join(names), 80, placeholder=' ...')}"
            yield f"{who} {agents if names else 'a share of the envs each'}"
        if index == roster.kinds.index(roster.kinds[index]):
            yield from describe_model(recipe.template, recipe.spec, job.config.model)
    if roster.pool:
        yield f"Self-play: {roster.past_share:.0%} of games are against up to {roster.pool} frozen versions"


def _idle_flags(job: Job) -> Iterator[tuple[bool, str, str]]:
    """Whether some flags are idle in this job, their names, and why. A later reason wins."""
    config, spec, first = job.config, job.spec, job.policies[0]
    custom = first.learner_model.custom.value
    images = [field.is_image for kind in spec.kinds for field in kind.observations.fields]
    has_reals = any(part.continuous for kind in spec.kinds for part in kind.actions.parts)
    yield not config.pbt.with_pbt, " ".join(flags_of(PbtConfig).keys() - {"with_pbt"}), "--with_pbt is off"
    yield not config.wandb.with_wandb, " ".join(flags_of(WandbConfig).keys() - {"with_wandb"}), "--with_wandb is off"
    yield not job.roster.pool, "self_play_share self_play_pool self_play_period_env_steps", "--self_play is off"
    yield not spec.seats or job.roster.policies == 1, "pbt_mix_policies_in_one_env", "no env has several policies"
    yield not job.layout.inference_workers, "policy_workers_per_policy", "inference is inline. Add --inference=worker"
    yield not config.layout.async_rl, "num_batches_to_accumulate", "synchronous training has no backlog"
    on_cpu = first.learner_model.device.type == "cpu"
    yield not job.layout.inference_workers, "cuda_graphs inference_gpus", "inference is inline. Add --inference=worker"
    yield not config.layout.async_rl, "overlap_copies", "synchronous training has no next batch to upload"
    yield on_cpu, " ".join(flags_of(CudaConfig)), "this run uses no GPU"
    yield not any(images), IMAGE_FLAGS, "no observation is an image"
    yield all(images), "encoder_mlp_layers", "every observation is an image. See --encoder_conv_mlp_layers"
    yield not config.model.use_rnn, RNN_FLAGS, "there is no RNN. Add --use_rnn"
    yield not first.learner_model.template.state_size, "rnn_skip", "there is no RNN. Add --use_rnn"
    yield not config.loss.balance_loss_coeff, "balance_env_steps", "--balance_loss_coeff is 0"
    yield not config.loss.with_vtrace, "vtrace_rho vtrace_c", "--with_vtrace is off"
    yield config.loss.with_vtrace, "gae_lambda recompute_values", "V-trace takes its place"
    yield config.optimizer.optimizer == "lamb", "fused_optimizer", "only Adam has a fused kernel"
    yield not config.model.normalize_input, "normalize_input_keys", "--normalize_input is off"
    yield MEASUREMENTS_KEY not in spec.inputs, "measurement_mlp_layers", "no observation is called 'measurements'"
    yield config.model.policy_initialization == "torch_default", "policy_init_gain", "PyTorch's first weights are kept"
    yield config.model.adaptive_stddev, "continuous_tanh_scale", "--adaptive_stddev is on"
    yield not has_reals, "adaptive_stddev initial_stddev rescale_actions continuous_tanh_scale", "no action is a Box"
    pooled = getattr(config.env_options, "envpool", False)
    yield not pooled, "envpool_num_threads envpool_thread_affinity_offset", "--envpool is off"
    yield config.layout.serial_mode, "default_niceness", "a serial run starts no process"
    yield bool(first.start or first.warm_start), INITIAL_FLAGS, "the weights come from a checkpoint"
    yield first.start is not None, "warm_start", "this run has a checkpoint of its own"
    yield config.layout.serial_mode, "heartbeat_reporting_interval", "no other process watches a serial run"
    yield not config.recovery.max_restarts, "restart_window_sec", "--max_restarts is 0"
    yield job.venue.rank.size == 1, "rank_timeout_sec", "there is one rank. Start several with torchrun"
    adaptive = "lr_schedule_kl_threshold lr_adaptive_min lr_adaptive_max"
    yield not config.optimizer.adapts_to_kl, adaptive, "--lr_schedule is not an adaptive one"
    evaluating = "eval_episodes eval_env eval_env_kwargs eval_deterministic"
    yield job.evaluation is None, evaluating, "--eval_every_env_steps is not set"
    yield bool(custom.encoder or custom.model), f"{IMAGE_FLAGS} encoder_mlp_layers", "the encoder is your own"
    yield bool(custom.core or custom.model), f"use_rnn {RNN_FLAGS}", "the core is your own"
    yield bool(custom.model), f"{HEAD_FLAGS} {INITIAL_FLAGS} nonlinearity precision", "the model is your own"


def _place(recipe: ModelRecipe) -> str:
    device = f"CUDA ({torch.cuda.get_device_name(recipe.device)})" if recipe.device.type == "cuda" else "CPU"
    return f"{device}, {str(recipe.precision).removeprefix('torch.')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _span(cpus: tuple[int, ...]) -> str:
    return str(cpus[0]) if len(cpus) == 1 else f"{cpus[0]}-{cpus[-1]}"
