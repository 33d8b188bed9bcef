"""Compiling a job's acting and learning in the runner, once for all its processes and restarts."""

from dataclasses import replace

from sf_core.algo.ranks import ALONE
from sf_core.compiling.compiler import Compiler
from sf_core.learning.batcher import Batcher
from sf_core.models.devices import CPU
from sf_core.processes.spawning import share_jax
from sf_core.sampling.inference import Actor
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.training.compilation import ACTING, LEARNING, Work, compile_work
from sf_core.training.job import Job
from sf_core.training.placement import LEAST_GPU_WORK
from sf_core.workers.env_probe import EnvProbe

BUSY_LEARNER = 0.25  # optimiser steps for each step of an env, from which sampling leaves a CPU nearly idle


def with_compilation(job: Job, wanted_threads: int | None, usable_cpus: int, env_probe: EnvProbe) -> Job:
    """Build a learner and an actor for each kind of agent, only to trace them, and add the result to the job."""
    config, layout, policy_of_kind = job.config, job.layout, {kind: each for each, kind in enumerate(job.mapping.kinds)}
    models = [job.policies[policy].learner_model.template for policy in policy_of_kind.values()]

    def one_buffer() -> RolloutBuffers:
        sizes = models[0].state_size, config.batch.rollout, layout.envs_per_group * job.spec.num_agents, 1, 1
        return RolloutBuffers(job.spec, *sizes, has_values=job.algorithm.reads_values(config))

    def act(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            Actor(job.policies[policy].actor_models[0].build(), one_buffer(), CPU, kind=kind, compiler=compiler)

    def learn(compiler: Compiler) -> None:
        for kind, policy in policy_of_kind.items():
            make_algorithm = job.algorithm.factory(job.learner_terms(policy, seed=0)._replace(demonstrations=()))
            algorithm = make_algorithm(job.policies[policy].learner_model.build(), ranks=ALONE, compiler=compiler)
            algorithm.env_steps = job.policies[policy].start.env_steps
            algorithm.prepare(Batcher(one_buffer(), job.batch.trajectories, CPU, kind=kind).empty_batch())

    first, obstacle = job.policies[0], "several ranks sum its gradients" if job.rank.size > 1 else ""
    works = {
        ACTING: Work(models, first.actor_models[0].device.type == "cpu", act),
        LEARNING: Work(models, first.learner_model.device.type == "cpu", learn, obstacle),
    }
    frames = max(config.run.train_for_env_steps - policy.start.env_steps for policy in job.policies)
    rate = job.algorithm.optimizer_steps_per_step(config)
    steps = frames / job.frames_per_step * rate
    # An env that uses JAX must be the first to import it, since it may set JAX's variables beforehand.
    on_start = bool if config.layout.serial_mode or any(each.imports_jax for each in env_probe.found) else share_jax
    wanted = config.layout.compile if frames > 0 else "auto"
    compilation = compile_work(wanted, works, steps, env_probe.signals.interrupt_if_received, on_start)
    # A busy learner gets another thread for each step's worth of work that would justify a GPU.
    more_threads = job.algorithm.work_per_step(config, models[0]) // LEAST_GPU_WORK if rate >= BUSY_LEARNER else 0
    is_compiled = not compilation.reasons[LEARNING]
    if is_compiled or (more_threads and works[LEARNING].on_cpu and not job.spec.has_images):
        is_bottleneck = rate >= BUSY_LEARNER or models[0].state_size > 0
        spare_cpus = max(0, usable_cpus - len(job.policies))
        threads = wanted_threads or 1 + min(max(more_threads, is_bottleneck), spare_cpus)
        layout = replace(layout, learner_threads=threads, most_learner_threads=threads)
    return replace(job, compilation=compilation, layout=layout)
