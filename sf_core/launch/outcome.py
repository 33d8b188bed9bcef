"""The end of a run: its scores, with what each is a mean of, and its result."""

import logging
import shlex
import signal
from collections.abc import Collection, Sequence

from sf_core.envs.episodes import SUCCESS
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.summaries import AGE_TAG, EPISODES_TAG, CurveReader, tag_of
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.result import TrainResult

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.1  # of the steps, if they were not learned from


def log_outcome(job: Job, progress: Sequence[Progress], typed: Collection[str]) -> None:
    """Log each policy's training score and best checkpoint, and the steps that went unused."""
    for index, (policy, own) in enumerate(zip(job.policies, progress, strict=True)):
        whose, scalars = f" of policy {index}" * (len(progress) > 1), own.scalars()
        if (reward := own.mean("reward")) is not None:
            success = "" if (rate := own.mean(SUCCESS)) is None else f" and success rate {rate:.0%}"
            log.info(
                f"Training reward{whose} {reward:.2f}{success}, over the last {own.episode_count} episodes. "
                f"The oldest of them ended {scalars[AGE_TAG]:,.0f} frames ago."
            )
        _log_best(job, policy.folder, own, whose, typed)
    if not progress[0].evaluation and progress[0].episode_count:
        log.info(
            f"To score the final policy alone, run: sample-forge eval {shlex.quote(str(job.policies[0].folder.path))}"
        )

    sampled = sum(own.sampled for own in progress)
    learned = sum(own.new_env_steps for own in progress) // job.frames_per_step
    if job.config.layout.async_rl and sampled - learned > NOTABLE_SHARE * sampled:
        log.info(f"The envs took another {sampled - learned:,} steps that were not learned from. See --async_rl.")


def _log_best(job: Job, folder: RunFolder, progress: Progress, whose: str, typed: Collection[str]) -> None:
    saving, evaluates = job.config.saving, job.config.evaluation.eval_every_env_steps > 0
    if any(folder.checkpoints.glob("best*.pth")):
        for best in [file for file in CheckpointStore(folder.checkpoints).files() if file.is_best][-1:]:
            source = "in evaluation" if evaluates else "over the training episodes before it"
            log.info(
                f"The best checkpoint{whose} is from {best.env_steps:,} frames. "
                f"Its {saving.save_best_metric} was {best.best_performance:.2f} {source}."
            )
    elif any(name.startswith("save_best") for name in typed):
        if progress.env_steps < saving.save_best_after:
            log.warning("No best checkpoint was saved, because the run ended before --save_best_after. Lower that.")
        elif evaluates and not progress.evaluation:
            log.warning("No best checkpoint was saved, because no evaluation ended. Lower --eval_every_env_steps.")
        elif not evaluates and progress.settled_mean(saving.save_best_metric) is None:
            log.warning(
                f"No best checkpoint was saved, because fewer than --stats_avg={saving.stats_avg} episodes reported "
                f"{saving.save_best_metric}. Lower that, or add --eval_every_env_steps."
            )


def result_of(folder: RunFolder, progress: Sequence[Progress], stopped_by: signal.Signals | None) -> TrainResult:
    """Sum up a run. If it had nothing left to train, its scores are the last points of its curves."""
    first = progress[0]
    metrics = first.scalars() | first.evaluation
    if first.step_budget_spent and not first.new_env_steps:
        metrics = {tag: points[-1].value for tag, points in CurveReader(folder.summaries).read().items()}
    episodes, age = (int(metrics[tag]) if tag in metrics else None for tag in (EPISODES_TAG, AGE_TAG))
    reward, success_rate, eval_reward = map(metrics.get, (tag_of("reward"), tag_of(SUCCESS), "eval/reward"))
    fps = sum(own.overall_fps() for own in progress)
    return TrainResult(folder.path, first.env_steps, fps, reward, stopped_by, episodes, age, success_rate, eval_reward)
