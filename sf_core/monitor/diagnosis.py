"""Saying why a policy is not learning, with the flag to try."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

from sf_core.learning.algorithm import UpdateStats
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.runner import RunnerListener
from sf_core.workers.messages import Updated

log = logging.getLogger(__name__)

# No verdict comes before half the budget, within these frames.
LEAST_FRAMES = 20_000
MOST_PATIENCE = 1_000_000
UPDATES_PER_CHECK = 10
FEWEST_EPISODES = 10
MOST_EPISODES = 100  # The scores of this many episodes are compared, from either end of the run.
SIGNIFICANT = 2.0  # standard errors
LONG_EPISODE = 5000
LONG_EPISODE_AT_THE_END = 500  # Both count the steps of each env.
LARGE_KL = 0.15
LOW_ENTROPY_SHARE = 0.1
LOW_ENTROPY_DROP = math.log(10)  # The share is of the first entropy of choices, and the drop is for each real number.
LOW_EXPLAINED_VARIANCE = 0.1


@dataclass(frozen=True)
class Task:
    """What a diagnosis needs to know of the run."""

    frames_per_step: int  # This counts all envs together.
    real_actions: int  # This many numbers in an action are drawn from a Gaussian.
    is_new: bool  # A trained policy may have nothing left to gain, so its score need not rise.
    has_rivals: bool  # The score need not rise if the opponents learn too.
    how_to_explore: str


class Symptoms:
    """Gathers one policy's statistics and scores since this start, and tells what they point to."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.updates = 0
        self._lowest = math.inf
        self._highest = -math.inf
        self._episode_ends = 0.0
        self._kl_sum = 0.0
        self._recent: deque[UpdateStats] = deque(maxlen=UPDATES_PER_CHECK)
        self._first_entropy = 0.0
        self._first_scores: list[float] = []
        self._later_scores: deque[float] = deque(maxlen=MOST_EPISODES)

    def record(self, stats: UpdateStats, scores: Sequence[float]) -> None:
        """Add an update's statistics, and the scores of the episodes that ended before it."""
        self._first_entropy = self._first_entropy if self.updates else stats.entropy
        self.updates += 1
        self._recent.append(stats)
        self._lowest = min(self._lowest, stats.batch.lowest_reward)
        self._highest = max(self._highest, stats.batch.highest_reward)
        self._episode_ends += stats.batch.episode_ends
        self._kl_sum += stats.kl_divergence or 0.0
        room = MOST_EPISODES - len(self._first_scores)
        self._first_scores += scores[:room]
        self._later_scores += scores[room:]

    def findings(self, frames: int, at_the_end: bool) -> dict[str, str]:
        """Return the message of each fault by its name, after `frames` frames."""
        steps = frames // self._task.frames_per_step
        task = self._task
        found = {}
        if not self._episode_ends and steps >= (LONG_EPISODE_AT_THE_END if at_the_end else LONG_EPISODE):
            found["endless"] = (
                f"No episode has ended in {steps:,} steps of each env, so there is no score, and an agent that is "
                "stuck stays so. Give the env a time limit, as with --env_wrappers 'TimeLimit(1000)'."
            )
        scores = [*self._first_scores, *self._later_scores]
        # A constant reward is a task in itself if episodes differ in length, which takes a few of them to tell.
        is_too_soon = self._lowest and self._episode_ends and len(scores) < FEWEST_EPISODES
        if task.is_new and self._lowest == self._highest and len(set(scores)) <= 1 and not is_too_soon:
            found["no reward"] = (
                f"No reward has been found: every step has paid {self._lowest:g}, and every episode has scored the "
                f"same. The entropy has gone from {self._first_entropy:.2f} to {self._recent[-1].entropy:.2f}. "
                "Check the env's reward. If it is only rare, add rewards for progress, or "
                f"{task.how_to_explore}."
            )
        elif task.is_new and not task.has_rivals and _has_stalled(scores):
            found |= {name: f"The score has not risen, and {text}" for name, text in self._likeliest_cause().items()}
        return found

    def _likeliest_cause(self) -> dict[str, str]:
        # These are the faults of learning on-policy.
        if self._recent[-1].kl_divergence is None:
            return {}
        entropy = median(each.entropy for each in self._recent)
        explained = median(each.explained_variance or 0.0 for each in self._recent)
        reals = self._task.real_actions
        first = self._first_entropy
        found = {}
        if (divergence := self._kl_sum / self.updates) > LARGE_KL:
            found["large updates"] = (
                f"the updates are too large: their mean KL divergence is {divergence:.2g}, where 0.01 is usual. "
                "Lower --learning_rate or --num_epochs."
            )
        elif entropy < (first - reals * LOW_ENTROPY_DROP if reals else first * LOW_ENTROPY_SHARE):
            found["deterministic"] = (
                f"the policy has become deterministic too early: its entropy fell from {first:.2f} to {entropy:.2f}. "
                "Start again with a higher --exploration_loss_coeff, such as 0.03."
            )
        elif explained < LOW_EXPLAINED_VARIANCE:
            found["poor critic"] = (
                f"the value function explains nothing: its explained variance is {explained:.2f}. The observations may "
                "lack what the reward depends on. Check them, or try --use_rnn. If the reward is rare and partly "
                "luck, lower --learning_rate."
            )
        return found


def _has_stalled(scores: Sequence[float]) -> bool:
    """Return whether the later half of the scores is not clearly above the earlier half. Too few tell nothing."""
    if (half := len(scores) // 2) < FEWEST_EPISODES:
        return False
    first = scores[:half]
    last = scores[-half:]
    return fmean(last) - fmean(first) <= SIGNIFICANT * math.sqrt((variance(first) + variance(last)) / half)


class Diagnosis(RunnerListener):
    """Warns of each fault when it is first found, and again at the end if it remains."""

    def __init__(self, job: Job, progress: Sequence[Progress]) -> None:
        frames_per_step = job.all_agents * job.frames_per_step
        self._progress = progress
        self._starts = [each.env_steps for each in progress]
        self._symptoms = []
        for policy in job.policies:
            reals = sum(part.size for part in policy.learner_model.spec.actions.parts if part.continuous)
            is_new = not (policy.start.checkpoint or policy.start.warm_start)
            task = Task(frames_per_step, reals, is_new, bool(job.spec.agents), job.algorithm.how_to_explore)
            self._symptoms.append(Symptoms(task))
        self._patience = min(max(job.config.run.train_for_env_steps // 2, LEAST_FRAMES), MOST_PATIENCE)
        self._reported: set[tuple[int, str]] = set()

    def on_update(self, report: Updated) -> None:
        policy = report.policy
        symptoms = self._symptoms[report.policy]
        symptoms.record(report.stats, [episode["reward"] for episode in self._progress[policy].new_episodes])
        if symptoms.updates % UPDATES_PER_CHECK == 0:
            for name, message in self._findings(policy, self._patience, at_the_end=False):
                if (policy, name) not in self._reported:
                    self._reported.add((policy, name))
                    log.warning(message)

    def on_end(self, error: BaseException | None) -> None:
        if error is not None:
            return
        for policy in range(len(self._progress)):
            for _, message in self._findings(policy, LEAST_FRAMES, at_the_end=True):
                log.warning("At the end of the run: %s", message)

    def _findings(self, policy: int, least_frames: int, at_the_end: bool) -> list[tuple[str, str]]:
        frames = self._progress[policy].env_steps - self._starts[policy]
        symptoms = self._symptoms[policy]
        if frames < least_frames or symptoms.updates < UPDATES_PER_CHECK:
            return []
        whose = f"For policy {policy}: " if len(self._progress) > 1 else ""
        return [(name, whose + message) for name, message in symptoms.findings(frames, at_the_end).items()]
