"""The first lines of a run: what will be trained, and where."""

import logging
import textwrap
from collections.abc import Iterator

from sf_core.models.actor_critic import describe_model
from sf_core.models.devices import describe_device
from sf_core.processes.machine import Cpus
from sf_core.settings.loading import Settings
from sf_core.settings.resolve import Layer, Resolved
from sf_core.training.job import Job
from sf_core.workers.messages import CallEnvs, ModelFactory

log = logging.getLogger(__name__)

ORIGINS = {
    Layer.TYPED: "the command",
    Layer.FILE: "the config file",
    Layer.STORED: "the stored run",
    Layer.RECIPE: "the recipe",
    Layer.ALGORITHM: "the algorithm's defaults",
}


def log_banner(job: Job, settings: Settings) -> None:
    config = job.config
    layout = job.layout
    spec = job.spec
    first = job.policies[0]
    if (rank := job.rank).size > 1:
        where = f", on CPUs {' '.join(map(_span, layout.worker_cpus))}" if layout.worker_cpus else ""
        envs = _count(layout.num_envs, "env")
        log.info(f"Rank {rank.index} of {rank.size}: {_place(first.learner_model)}, with {envs}{where}")
    if not rank.is_main:
        return
    log.info("Training on %s, seed %s, in %s", settings.env_title, job.seed, settings.folder.path)
    if (start := first.start).checkpoint:
        log.info(f"Resuming from {start.checkpoint.name} at {start.env_steps:,} frames")
        for name, (_, old, new) in settings.resolved.changes().items():
            log.info("  --%s changes from %.200s to %.200s", name, old, new)
        if names := [call.method if isinstance(call, CallEnvs) else "their reward shaping" for call in job.env_calls]:
            log.info("  The envs are set as they were: %s", ", ".join(dict.fromkeys(names)))
    elif start.warm_start:
        log.info("Starting at 0 frames, with the weights of %s", start.warm_start)
        if start.new_layers:
            log.info("  These layers do not fit this env, and begin anew: %s", ", ".join(start.new_layers))
    for line in (*_describe_policies(job), *job.algorithm.describe(config, spec)):
        log.info(line)
    if start.env_steps < (frames := config.optimizer.critic_warmup_env_steps):
        log.info(f"For the first {frames:,} frames, the policy is held still while the critic learns.")

    mode = "asynchronous" if job.is_async else "synchronous"
    threads = _count(layout.learner_threads, "thread")
    if job.deterministic:
        mode += ", deterministic"
    elif layout.most_learner_threads > layout.learner_threads:
        threads += f" (up to {layout.most_learner_threads} while sampling is paused)"
    places = " and ".join(dict.fromkeys(_place(policy.learner_model) for policy in job.policies))
    log.info(
        f"Learner{'s' if len(job.policies) > 1 else ''}: {places}, {threads}, {mode}"
        + (", everything in one process" if config.layout.serial_mode else "")
    )
    if job.cannot_repeat:
        log.info(f"This run will not repeat exactly, because {job.cannot_repeat}.")
    if keys := config.model.critic_obs_keys:
        log.info(f"Only the critic sees {', '.join(keys)}.")
    if job.too_small_for_gpu:
        log.info("The model stays on the CPU, because it is too small to gain from the GPU. --device=cuda overrides.")
    for line in _describe_sampling(job):
        log.info(line)
    if steps := sum(job.warm_up_steps()) * spec.games:
        log.info(f"Warm-up: {steps:,} random steps that are not counted, unless --decorrelate_envs_on_one_worker=False")
    if config.layout.transport == "signal_slot" and not config.layout.serial_mode:
        log.info("Signals: signal-slot-mp, over faster-fifo queues")
    if (cpus := Cpus.detect()).usable < len(cpus.allowed):
        log.info(
            "A CPU quota allows %d of the %d CPUs, so the defaults are sized for that.", cpus.usable, len(cpus.allowed)
        )
    if "fast" in settings.family.presets and not (config.run.preset or start.checkpoint or start.warm_start):
        log.info("For a good agent much sooner, start a run with --preset=fast.")
    _log_origins(settings.resolved)


def _log_origins(resolved: Resolved) -> None:
    """Tell the run's log file which layer set each flag that is not at its own default."""
    values = resolved.config.flat()
    changed = [name for name, each in resolved.flags.items() if values[name] != each.default]
    for layer, source in ORIGINS.items():
        if names := [name for name in changed if resolved.origin(name) is layer]:
            log.debug("From %s: %s", source, ", ".join(names))


def _describe_sampling(job: Job) -> Iterator[str]:
    layout = job.layout
    spec = job.spec
    if job.is_on_device:
        yield f"Simulator: {spec.num_agents:,} copies in the learner's process. Every tensor stays on its device."
        yield str(job.compilation)
        return
    where = _count(layout.inference_workers, "worker") if layout.inference_workers else "inline in each rollout worker"
    yield f"Inference: {' and '.join(map(_place, job.policies[0].actor_models))}, {where}"
    yield str(job.compilation)
    pinned = f", pinned to CPUs {' '.join(map(_span, layout.worker_cpus))}" if layout.worker_cpus else ""
    width = f" of {spec.num_agents} {'agents' if spec.agents else 'copies'}" if spec.num_agents > 1 else ""
    yield (
        f"Rollouts: {_count(layout.num_workers, 'worker')} x {_count(layout.num_envs_per_worker, 'env')}{width} "
        f"in {_count(layout.worker_num_splits, 'group')}{pinned}"
    )
    if spec.fills_its_device:
        yield f"The simulator's tensors, on {spec.tensor_device}, pass through host memory at every step."


def _describe_policies(job: Job) -> Iterator[str]:
    mapping = job.mapping
    for index, policy in enumerate(job.policies):
        rivals = mapping.rivals(index)
        factory = policy.learner_model
        if index == rivals[0] and (job.spec.agents or mapping.policies > 1):
            names = [
                agent.name
                for agent, candidates in zip(job.spec.agents, mapping.candidates, strict=False)
                if index in candidates
            ]
            who = f"Policy {index} plays" if len(rivals) == 1 else f"Policies {', '.join(map(str, rivals))} play"
            agents = (
                f"agent{'s' if len(names) > 1 else ''} {textwrap.shorten(', '.join(names), 80, placeholder=' ...')}"
            )
            yield f"{who} {agents if names else 'a share of the envs each'}"
        if index == mapping.kinds.index(mapping.kinds[index]):
            yield from describe_model(factory.template, factory.spec, job.config.model)
    if mapping.pool:
        yield f"Self-play: {mapping.past_share:.0%} of games are against up to {mapping.pool} frozen versions"


def _place(factory: ModelFactory) -> str:
    return describe_device(factory.device, factory.precision, factory.tf32)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _span(cpus: tuple[int, ...]) -> str:
    return str(cpus[0]) if len(cpus) == 1 else f"{cpus[0]}-{cpus[-1]}"
