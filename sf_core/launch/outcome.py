"""The end of a run: its scores, with what each is a mean of, and its result."""

import logging
import shlex
import signal
from collections.abc import Collection, Sequence

from sf_core.envs.episodes import SUCCESS
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.summaries import AGE_TAG, SCORE_PREFIX, Curves, saved_score, tag_of
from sf_core.training.job import Job
from sf_core.training.progress import Progress
from sf_core.training.result import TrainResult

log = logging.getLogger(__name__)

NOTABLE_SHARE = 0.1  # of the steps, if they were not learned from


def log_outcome(job: Job, progress: Sequence[Progress], typed: Collection[str]) -> None:
    """Log each policy's training score and best checkpoint, and the steps that went unused."""
    for index, own in enumerate(progress):
        whose, scalars = f" of policy {index}" * (len(progress) > 1), own.scalars()
        if (reward := own.mean("reward")) is not None:
            success = "" if (rate := own.mean(SUCCESS)) is None else f" and success rate {rate:.0%}"
            log.info(
                f"Training reward{whose} {reward:.2f}{success}, over the last {own.episode_count} episodes. "
                f"The oldest of them ended {scalars[AGE_TAG]:,.0f} frames ago."
            )
        _log_best(job, job.folder_of(index), own, whose, typed)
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


def log_scores(folder: RunFolder, curves_of: Sequence[Curves], advises: bool) -> None:
    """Log the score of each policy's saved agent, and with `advises`, the command that gives a closer one."""
    for policy, curves in enumerate(curves_of):
        reward, rate, episodes = (saved_score(curves, name) for name in ("reward", SUCCESS, "episodes"))
        if reward and episodes:
            whose = f" of policy {policy}" * (len(curves_of) > 1)
            success = f", with a success rate of {rate.value:.0%}," if rate and SCORE_PREFIX + SUCCESS in curves else ""
            log.info(
                f"The saved agent{whose} scores {reward.value:.2f}{success} over {episodes.value:.0f} new episodes."
            )
    if advises:
        log.info(f"To score it over more episodes, run: sample-forge eval {shlex.quote(str(folder.path))}")


def result_of(
    folder: RunFolder, curves: Curves, progress: Sequence[Progress], stopped_by: signal.Signals | None
) -> TrainResult:
    """Sum up a run, with the scores that policy 0's curves end on."""
    first = progress[0]
    metrics = {tag: points[-1].value for tag, points in curves.items()} if not first.new_env_steps else {}
    metrics |= first.scalars() | first.evaluation
    score = {name: point.value for name in ("reward", "episodes", SUCCESS) if (point := saved_score(curves, name))}
    reports_success = SCORE_PREFIX + SUCCESS in curves or tag_of(SUCCESS) in curves
    return TrainResult(
        folder.path,
        first.env_steps,
        fps=sum(own.overall_fps() for own in progress),
        mean_reward=score.get("reward"),
        stopped_by=stopped_by,
        mean_reward_episodes=int(score["episodes"]) if "episodes" in score else None,
        mean_reward_age=0 if score else None,
        success_rate=score.get(SUCCESS) if reports_success else None,
        eval_reward=metrics.get("eval/reward"),
        training_reward=metrics.get(tag_of("reward")),
    )
