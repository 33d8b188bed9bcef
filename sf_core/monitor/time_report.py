"""Where a run's time went, which stage holds it back, and which flags would speed that up."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from sf_core.processes.event_loop import ACTING, LEARNING, STARTING, STEPPING, SYNCING, WAITING, YIELDING
from sf_core.processes.messages import Finished, Heartbeat, ProcessId, Report
from sf_core.processes.supervisor import RestartRun
from sf_core.stopping import StopSignals
from sf_core.training.job import Job
from sf_core.training.runner import RunnerListener

log = logging.getLogger(__name__)


Times = Mapping[str, Mapping[str, float]]  # These are seconds, by process and activity.

WAITED_FOR = {WAITING: "the hand-overs between processes", SYNCING: "a slower rank"}
BUSY = 0.3  # A stage that fills less of its processes' time than this is not what they wait for.

WIDE_GROUP = 64  # Beyond this many agents, a wider group spreads the cost of a pass no further.


class TimeReport(RunnerListener):
    """Logs the report at the end of a run, and whenever a signal asks. `advice` has a sentence for each stage."""

    def __init__(self, advice: Mapping[str, str], signals: StopSignals) -> None:
        self._advice = advice
        self._signals = signals
        self._times: dict[ProcessId, dict[str, float]] = {}

    def on_start(self, processes: Sequence[ProcessId]) -> None:
        self._processes = processes
        self._began = time.monotonic()
        self._cpu_before = time.process_time()

    def on_report(self, process: ProcessId, report: Report) -> bool:
        match report:
            case Heartbeat(None, seconds) | Finished(seconds):
                self._times[process] = seconds
        return False

    def on_tick(self) -> None:
        if self._signals.take_request_for_report():
            self._log()

    def on_end(self, error: BaseException | None) -> None:
        if self._times and not isinstance(error, RestartRun):
            self._log()

    def _log(self) -> None:
        times = {str(process): self._times[process] for process in self._processes if process in self._times}
        if len(self._processes) > 1:  # Otherwise this process does all the work, and has reported it.
            busy = time.process_time() - self._cpu_before
            times["runner"] = {"supervising": busy, WAITING: time.monotonic() - self._began - busy}
        log.info(describe_times(times, self._advice))


def describe_times(times: Times, advice: Mapping[str, str]) -> str:
    lines = [line for name, seconds in times.items() for line in _describe_process(name, seconds)]
    if stage := busiest_stage(times):
        lines.append(f"Bottleneck: {WAITED_FOR.get(stage, stage)}. {advice[stage]}.")
    return "\n".join(["Where the time went:", *lines])


def _shares(seconds: Mapping[str, float]) -> Counter[str]:
    total = sum(spent for activity, spent in seconds.items() if activity != STARTING)
    return Counter({activity: spent / total for activity, spent in seconds.items() if activity != STARTING and total})


def _describe_process(name: str, seconds: Mapping[str, float]) -> Iterator[str]:
    start = f"{seconds[STARTING]:.1f} s to start, then " if STARTING in seconds else ""
    yield f"  {name}: {start}{sum(seconds.values()) - seconds.get(STARTING, 0):.1f} s"
    yield from (f"    {share:4.0%} {activity}" for activity, share in _shares(seconds).most_common() if share > 0.005)


def busiest_stage(times: Times) -> str | None:
    """Return the stage that holds the run back: WAITING if none is busy, and None until each has run."""
    # A worker that lends its CPU is no freer to step its envs than if it were busy.
    shares = [_shares({**seconds, YIELDING: 0.0}) for seconds in times.values()]
    stages = {stage: [share[stage] for share in shares if stage in share] for stage in (STEPPING, ACTING, LEARNING)}
    if not all(stages.values()):
        return None
    if any(share[SYNCING] > max(BUSY, share[LEARNING]) for share in shares):
        return SYNCING
    stage = max(stages, key=lambda stage: fmean(stages[stage]))
    return stage if fmean(stages[stage]) >= BUSY else WAITING


def bottleneck_advice(job: Job) -> dict[str, str]:
    """Return a sentence of advice for each stage."""
    options = {
        WAITING: ["raise --num_envs_per_worker"],
        SYNCING: ["give the ranks equal CPUs", "raise --num_batches_to_accumulate"],
        STEPPING: _for_envs(job),
        ACTING: _for_acting(job),
        LEARNING: [*job.algorithm.ways_to_learn_faster(job.config), _smaller_model(job)],
    }
    texts = {stage: ", or ".join(remedies) for stage, remedies in options.items()}
    return {stage: text[0].upper() + text[1:] for stage, text in texts.items()}


def _for_envs(job: Job) -> Iterator[str]:
    layout = job.layout
    if job.is_on_device:
        yield "try another number of copies in the simulator"
    elif job.config.layout.serial_mode:
        yield "leave out --serial_mode"
    elif layout.num_workers < layout.sampling_cpus:
        yield f"raise --num_workers from {layout.num_workers} to {layout.sampling_cpus}"
    else:
        yield f"raise --num_workers above {layout.num_workers} if the env waits rather than computes"
    yield job.algorithm.how_to_learn_more


def _for_acting(job: Job) -> Iterator[str]:
    layout = job.layout
    if job.is_on_device:
        yield "give the simulator more copies"
    elif layout.envs_per_group * job.spec.num_agents < WIDE_GROUP:
        yield f"raise --num_envs_per_worker from {layout.num_envs_per_worker}"
    if layout.inference_workers:
        yield f"raise --policy_workers_per_policy from {layout.inference_workers}"
    elif job.policies[0].learner_model.device.type == "cuda":
        yield "use --cuda_graphs" if job.is_on_device else "use --inference=worker"
    yield _smaller_model(job)


def _smaller_model(job: Job) -> str:
    if job.policies[0].learner_model.custom.value.for_acting().names:
        return "make your model smaller"
    images = job.spec.has_images
    flags = ["encoder_conv_architecture" if images else "encoder_mlp_layers"]
    if job.config.model.use_rnn:
        flags.append("rnn_size")
    return f"start a smaller model with {' and '.join(f'--{name}' for name in flags)}"
