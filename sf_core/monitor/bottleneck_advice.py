"""The flags that would speed up a job, for each stage that may hold it back."""

from collections.abc import Iterator

from sf_core.processes.timing import ACTING, LEARNING, STEPPING, SYNCING, WAITING
from sf_core.training.job import Job

WIDE_GROUP = 64  # agents, beyond which a wider group spreads the cost of a pass no further


def bottleneck_advice(job: Job) -> dict[str, str]:
    """Return a sentence of advice for each stage."""
    options = {
        WAITING: ["raise --num_envs_per_worker"],
        SYNCING: ["give the ranks equal CPUs", "raise --num_batches_to_accumulate"],
        STEPPING: _for_envs(job),
        ACTING: _for_acting(job),
        LEARNING: [*job.algorithm.advice_for_learning(job.config), _smaller_model(job)],
    }
    texts = {stage: ", or ".join(own) for stage, own in options.items()}
    return {stage: text[0].upper() + text[1:] for stage, text in texts.items()}


def _for_envs(job: Job) -> Iterator[str]:
    layout = job.layout
    if job.config.layout.serial_mode:
        yield "leave out --serial_mode"
    elif layout.num_workers < layout.sampling_cpus:
        yield f"raise --num_workers from {layout.num_workers} to {layout.sampling_cpus}"
    else:
        yield f"raise --num_workers above {layout.num_workers} if the env waits rather than computes"
    yield job.algorithm.advice_for_idle_learner()


def _for_acting(job: Job) -> Iterator[str]:
    layout = job.layout
    if layout.envs_per_group * job.spec.num_agents < WIDE_GROUP:
        yield f"raise --num_envs_per_worker from {layout.num_envs_per_worker}"
    if layout.inference_workers:
        yield f"raise --policy_workers_per_policy from {layout.inference_workers}"
    elif job.policies[0].learner_model.device.type == "cuda":
        yield "use --inference=worker"
    yield _smaller_model(job)


def _smaller_model(job: Job) -> str:
    if job.policies[0].learner_model.custom.value.for_acting().names:
        return "make your model smaller"
    images = job.spec.has_images
    flags = ["encoder_conv_architecture" if images else "encoder_mlp_layers", *["rnn_size"] * job.config.model.use_rnn]
    return f"start a smaller model with {' and '.join(f'--{name}' for name in flags)}"
