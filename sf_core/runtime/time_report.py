"""Where a run's time went, which stage holds it back, and the flag that would help."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean

from sf_core.runtime.job import Job

Times = Mapping[str, Mapping[str, float]]  # seconds, by process and activity

STARTING, WAITING, LENDING = "starting", "waiting", "lending its CPU to the learner"
STEPPING, ACTING, LEARNING = "stepping envs", "choosing actions", "learning"
MEETING = "waiting for the other ranks"
BUSY = 0.3  # a stage that fills less of its processes' time than this is not what they wait for
WIDE_GROUP = 64  # slots, beyond which a wider group spreads the cost of a pass no further


def describe_times(times: Times, job: Job) -> str:
    lines = [line for name, seconds in times.items() for line in _describe_process(name, seconds)]
    return "\n".join(["Where the time went:", *lines, *_describe_bottleneck(busiest_stage(times), job)])


def _shares(seconds: Mapping[str, float]) -> Counter[str]:
    total = sum(spent for activity, spent in seconds.items() if activity != STARTING)
    return Counter({activity: spent / total for activity, spent in seconds.items() if activity != STARTING and total})


def _describe_process(name: str, seconds: Mapping[str, float]) -> Iterator[str]:
    start = f"{seconds[STARTING]:.1f} s to start, then " if STARTING in seconds else ""
    yield f"  {name}: {start}{sum(seconds.values()) - seconds.get(STARTING, 0):.1f} s"
    yield from (f"    {share:4.0%} {activity}" for activity, share in _shares(seconds).most_common() if share > 0.005)


def busiest_stage(times: Times) -> str | None:
    """WAITING if no stage is busy, and None until each has run."""
    # A worker that lends its CPU is no freer to step its envs than if it were busy.
    shares = [_shares({**seconds, LENDING: 0.0}) for seconds in times.values()]
    stages = {stage: [own[stage] for own in shares if stage in own] for stage in (STEPPING, ACTING, LEARNING)}
    if not all(stages.values()):
        return None
    if any(own[MEETING] > max(BUSY, own[LEARNING]) for own in shares):
        return MEETING
    stage = max(stages, key=lambda stage: fmean(stages[stage]))
    return stage if fmean(stages[stage]) >= BUSY else WAITING


def _describe_bottleneck(stage: str | None, job: Job) -> Iterator[str]:
    if stage == WAITING:
        yield "Bottleneck: the hand-overs between processes. Raise --num_envs_per_worker."
    elif stage == MEETING:
        yield "Bottleneck: a slower rank. Give the ranks equal CPUs, or raise --num_batches_to_accumulate."
    elif stage:
        remedies = {STEPPING: _for_envs, ACTING: _for_acting, LEARNING: _for_learning}[stage](job)
        yield f"Bottleneck: {stage}. {', or '.join(remedies).capitalize()}."


def _for_envs(job: Job) -> Iterator[str]:
    layout = job.layout
    if job.config.layout.serial_mode:
        yield "leave out --serial_mode"
    elif layout.num_workers < layout.sampling_cpus:
        yield f"raise --num_workers from {layout.num_workers} to {layout.sampling_cpus}"
    else:
        yield f"raise --num_workers above {layout.num_workers} if the env waits rather than computes"
    yield "learn more from each frame with a higher --num_epochs"


def _for_acting(job: Job) -> Iterator[str]:
    layout = job.layout
    if layout.envs_per_group * job.spec.slots < WIDE_GROUP:
        yield f"raise --num_envs_per_worker from {layout.num_envs_per_worker}"
    if layout.inference_workers:
        yield f"raise --policy_workers_per_policy from {layout.inference_workers}"
    elif job.policies[0].learner_model.device.type == "cuda":
        yield "use --inference=worker"
    yield _smaller_model(job)


def _for_learning(job: Job) -> Iterator[str]:
    batch = job.config.batch
    if batch.num_epochs > 1:
        yield f"lower --num_epochs from {batch.num_epochs}"
    if batch.batch_size < 1024:
        yield f"raise --batch_size from {batch.batch_size}"
    yield _smaller_model(job)


def _smaller_model(job: Job) -> str:
    if job.policies[0].learner_model.custom.value.for_acting().names:
        return "make your model smaller"
    images = job.spec.has_images
    flags = ["encoder_conv_architecture" if images else "encoder_mlp_layers", *["rnn_size"] * job.config.model.use_rnn]
    return f"start a smaller model with {' and '.join(f'--{name}' for name in flags)}"
