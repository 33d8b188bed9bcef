"""Where a run's time went, and which stage holds it back."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean

Times = Mapping[str, Mapping[str, float]]  # seconds, by process and activity

STARTING, WAITING, LENDING = "starting", "waiting", "lending its CPU to the learner"
STEPPING, ACTING, LEARNING = "stepping envs", "choosing actions", "learning"
MEETING = "waiting for the other ranks"
WAITED_FOR = {WAITING: "the hand-overs between processes", MEETING: "a slower rank"}
BUSY = 0.3  # a stage that fills less of its processes' time than this is not what they wait for


def describe_times(times: Times, remedies: Mapping[str, str]) -> str:
    lines = [line for name, seconds in times.items() for line in _describe_process(name, seconds)]
    if stage := busiest_stage(times):
        lines.append(f"Bottleneck: {WAITED_FOR.get(stage, stage)}. {remedies[stage]}.")
    return "\n".join(["Where the time went:", *lines])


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
