"""Compiling a job's acting and learning before its workers start, and choosing the learner's threads to suit."""

from dataclasses import replace

from sf_core.compiling.compiler import Compiler
from sf_core.learning.batcher import Batcher
from sf_core.models.devices import CPU
from sf_core.processes.spawning import share_jax
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.training.compilation import ACTING, LEARNING, Work, compile_work
from sf_core.training.job import Job
from sf_core.training.layout import LEAST_GPU_WORK
from sf_core.workers.env_probe import EnvProbe

# With this many optimiser steps for each step of an env, sampling leaves a CPU nearly idle.
BUSY_LEARNER = 0.25


def with_compilation(job: Job, usable_cpus: int, env_probe: EnvProbe) -> Job:
    """Build a learner and an actor for each kind of agent, only to trace them, and add the result to the job."""
    config = job.config
    policy_of_kind = {kind: policy for policy, kind in enumerate(job.mapping.kinds)}
    models = [job.policies[policy].learner_model.template for policy in policy_of_kind.values()]

    def one_buffer() -> RolloutBuffers:
        return RolloutBuffers(
            job.spec,
            state_size=models[0].state_size,
            rollout=config.batch.rollout,
            width=job.agents_per_group,
            groups=1,
            per_group=1,
            has_values=job.algorithm.reads_values(config),
        )

    def act(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            Actor(job.policies[policy].actor_models[0].build(), one_buffer(), CPU, kind=kind, compiler=compiler)

    def learn(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            context = replace(job.algorithm_context(policy, seed=0, compiler=compiler), demonstrations=())
            algorithm = job.algorithm(job.policies[policy].learner_model.build(), config, context)
            algorithm.env_steps = job.policies[policy].start.env_steps
            algorithm.prepare(Batcher(one_buffer(), job.trajectories_per_batch, CPU, kind=kind).empty_batch())

    acts_on_cpu = job.policies[0].actor_models[0].device.type == "cpu"
    learns_on_cpu = job.policies[0].learner_model.device.type == "cpu"
    obstacle = "several ranks sum its gradients" if job.rank.size > 1 else ""
    frames = max(config.run.train_for_env_steps - policy.start.env_steps for policy in job.policies)
    rate = job.algorithm.optimizer_steps_per_step(config)
    # An env that uses JAX must be the first to import it, since it may set JAX's variables beforehand.
    may_share_jax = not (config.layout.serial_mode or any(each.imports_jax for each in env_probe.found))
    compilation = compile_work(
        config.layout.compile if frames > 0 else "auto",
        works={ACTING: Work(models, acts_on_cpu, act), LEARNING: Work(models, learns_on_cpu, learn, obstacle)},
        optimizer_steps=frames / job.frames_per_step * rate,
        batch_size=config.batch.batch_size,
        while_waiting=env_probe.signals.interrupt_if_received,
        on_start=share_jax if may_share_jax else lambda: None,
    )

    # A busy learner gets another thread for each step's worth of work that would justify a GPU.
    layout = job.layout
    more_threads = job.algorithm.work_per_step(config, models[0]) // LEAST_GPU_WORK if rate >= BUSY_LEARNER else 0
    is_compiled = not compilation.reasons[LEARNING]
    if not job.is_on_device and (is_compiled or (more_threads and learns_on_cpu and not job.spec.has_images)):
        is_bottleneck = rate >= BUSY_LEARNER or models[0].state_size > 0
        spare_cpus = max(0, usable_cpus - len(job.policies))
        threads = config.layout.learner_threads or 1 + min(max(more_threads, is_bottleneck), spare_cpus)
        layout = replace(layout, learner_threads=threads, most_learner_threads=threads)
    return replace(job, compilation=compilation, layout=layout)
