"""The optional features, and the one place where they attach to training."""

from collections.abc import Sequence
from dataclasses import dataclass

from sf_core.distributed.rendezvous import StoreAddress
from sf_core.distributed.sync import RankLearner, RankListener
from sf_core.evaluation.listener import EvaluationListener
from sf_core.evaluation.publisher import SnapshotPublisher
from sf_core.evaluation.wiring import wire_evaluation
from sf_core.evaluation.worker import EvaluationSetup
from sf_core.experiment.summaries import read_curve
from sf_core.launch.wiring import Wiring
from sf_core.learning.weights import SharedWeights
from sf_core.monitor.bottleneck_advice import bottleneck_advice
from sf_core.monitor.diagnosis import Diagnosis
from sf_core.monitor.display import Display
from sf_core.monitor.progress_bar import ProgressBar
from sf_core.monitor.time_report import TimeReport
from sf_core.population.elo import RatingRecorder, Ratings
from sf_core.population.pbt import PBT
from sf_core.population.pbt_learner import PbtLearner
from sf_core.population.self_play import OpponentPool
from sf_core.processes.event_loop import EventLoop
from sf_core.stopping import StopSignals
from sf_core.training.job import Job
from sf_core.training.listener import RunnerListener, Send
from sf_core.training.progress import Progress
from sf_core.workers.snapshots import Snapshots

EVALUATION_ENVS = 4  # during training
LONGEST_POOL_PERIOD = 1_000_000  # frames


@dataclass(frozen=True)
class Features:
    """What evaluation, several ranks, PBT, self-play and the display need besides the job."""

    evaluation: EvaluationSetup | None
    store_address: StoreAddress

    def wire(self, job: Job) -> list[EventLoop]:
        """Wire the job, add the features' listeners and workers, and return every event loop."""
        config, size = job.config, job.mapping.pool
        pools = [SharedWeights(policy.learner_model.template, size) for policy in job.policies] if size else []
        wiring = Wiring(job, pools)
        for policy, learner in enumerate(wiring.learners):
            if job.rank.size > 1:  # first, so that the others see weights that agree with rank 0's
                learner.listeners.append(RankLearner(learner, self.store_address))
            if self.evaluation:
                snapshots = _add_evaluator(job, self.evaluation, wiring, policy)
                learner.listeners.append(SnapshotPublisher(learner, snapshots, _owed_evaluations(job)[policy]))
            if pools:
                period = config.run.period(config.policies.self_play_period_env_steps, LONGEST_POOL_PERIOD)
                learner.listeners.append(OpponentPool(learner, Snapshots(pools[policy], period)))
            learner.listeners += [RatingRecorder(learner), PbtLearner(learner)]
        return list(wiring.event_loops.values())

    def has_work_left(self, job: Job) -> bool:
        """Return whether a run that has spent its budget lacks its last evaluation."""
        if not self.evaluation or job.rank.size > 1:
            return False
        curves = ((read_curve(each.folder.summaries, "eval/reward"), each.start.env_steps) for each in job.policies)
        return any(not points or points[-1].env_steps < env_steps for points, env_steps in curves)

    def listeners(
        self, job: Job, progress: Sequence[Progress], send: Send, signals: StopSignals
    ) -> list[RunnerListener]:
        """Make the runner's listeners. Ratings come before PBT, which copies a donor's rating."""
        console, best_metric = job.config.console, job.config.saving.save_best_metric
        return [
            *([RankListener(progress[0], send)] if job.rank.size > 1 else []),
            *([EvaluationListener(progress, _owed_evaluations(job), best_metric, send)] if self.evaluation else []),
            Ratings(progress, job.mapping.kinds, send),
            PBT(job, progress, send),
            Display(progress, job.rank.is_main and not console.hides_log),
            *([ProgressBar(progress)] if job.rank.is_main and console.progress_bar else []),
            TimeReport(bottleneck_advice(job), signals),
            *([Diagnosis(job, progress)] if job.rank.is_main else []),
        ]


def _owed_evaluations(job: Job) -> list[bool]:
    """Return whether each policy starts at its last frame, so that its last evaluation may have been cut short."""
    budget = job.config.run.train_for_env_steps
    return [policy.start.env_steps >= budget for policy in job.policies]


def _add_evaluator(job: Job, setup: EvaluationSetup, wiring: Wiring, policy: int) -> Snapshots:
    """Add a policy's evaluator, and return where it looks for weights."""
    config, layout = job.config, job.layout
    assert config.run.seed is not None
    weights = SharedWeights(job.policies[policy].learner_model.template)
    # Each env of a vector has an index of its own.
    first = layout.num_workers + policy, job.all_agents + policy * EVALUATION_ENVS
    work = config.evaluation.eval_episodes, 1, 1 if setup.spec.has_one_copy else EVALUATION_ENVS, config.run.seed
    wire_evaluation(setup, [weights], *work, wiring.event_loop, policy, first)
    return Snapshots(weights, config.evaluation.eval_every_env_steps)
