"""The runner's side of evaluation during training."""

import logging

from sf_core.envs.episodes import Episode
from sf_core.training.progress import Progress, episode_scalars
from sf_core.workers.messages import Evaluated

log = logging.getLogger(__name__)


class EvaluationCurve:
    def __init__(self, progress: Progress, whose: str = "") -> None:
        self._progress, self._whose = progress, whose
        self._due: list[int] = []  # the frames of the snapshots that have no score yet
        self._episodes: list[Episode] = []
        self._scored_at = -1
        self._warned = False

    @property
    def pending(self) -> bool:
        return bool(self._due)

    def expect(self, env_steps: int) -> None:
        if env_steps > self._scored_at:  # a quick score can overtake its announcement
            self._due.append(env_steps)

    def start_again(self) -> None:
        """A new evaluator plays the newest snapshot from its first episode."""
        self._episodes = []

    def record(self, report: Evaluated) -> None:
        if report.env_steps <= self._scored_at:
            return
        self._episodes += [episode for _, episode in report.episodes]
        if not report.complete:
            return
        names = dict.fromkeys(name for episode in self._episodes for name in episode)
        scalars: dict[str, float] = {}
        for name in names:
            scalars |= episode_scalars(f"eval/{name}", [each[name] for each in self._episodes if name in each])
        self._progress.points += [(tag, value, report.env_steps) for tag, value in scalars.items()]
        reward, count = scalars["eval/reward"], len(self._episodes)
        log.info(f"Evaluation{self._whose} at {report.env_steps:,} frames: reward {reward:.2f} over {count} episodes")

        if any(due < report.env_steps for due in self._due) and not self._warned:
            self._warned = True
            log.warning(
                "Evaluation is slower than --eval_every_env_steps, so some are skipped. Training does not wait."
            )
        self._scored_at = report.env_steps
        self._episodes, self._due = [], [due for due in self._due if due > report.env_steps]
