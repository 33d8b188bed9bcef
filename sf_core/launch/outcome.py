"""The end of a run: scoring the saved agent as `eval` would, and summing up the result."""

import logging
import math
import shlex
import signal
from collections.abc import Collection, Sequence
from contextlib import closing
from statistics import fmean

import torch

from sf_core.config.commands import MatchConfig
from sf_core.envs.gymnasium_envs import is_quicker_in_this_process
from sf_core.envs.infos import SUCCESS, by_statistic
from sf_core.envs.seeds import derive_seeds, restoring_torch_generator
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.evaluation.command import Work, play
from sf_core.evaluation.players import load_players
from sf_core.evaluation.scores import IF_ENDLESS
from sf_core.evaluation.worker import EvaluationSetup
from sf_core.models.devices import CPU, limited_to
from sf_core.process_state import collect_garbage
from sf_core.processes.machine import Cpus
from sf_core.results import TrainResult, score_text
from sf_core.settings.loading import load_settings
from sf_core.stopping import StopSignals
from sf_core.storage.checkpoints import CheckpointStore
from sf_core.storage.folder import RunFolder
from sf_core.storage.logs import silenced
from sf_core.storage.summaries import AGE_TAG, SCORE_PREFIX, CurveReader, Curves, Summaries, saved_score, tag_of
from sf_core.training.job import Job, UserCode
from sf_core.training.progress import Progress, episode_scalars

log = logging.getLogger(__name__)


FEWEST_EPISODES = 5
USUAL_EPISODES = 20
MOST_EPISODES = 100
FREE_STEPS = 5000  # The usual episodes may take this many steps, however short the training was.
SHARE_OF_TRAINING = 0.05  # Further episodes may take this share of the training's steps.
MOST_ENVS_PER_WORKER = 5
PATIENCE = 4  # An episode may last this many times as long as the longest of training.

NOTABLE_SHARE = 0.1  # The log says so if this share of the steps was not learned from.


def episodes_to_score(chosen: int | None, steps_trained: int, episode_steps: float | None) -> int:
    """Return --score_episodes, or else as many as cost little beside the training."""
    if chosen is not None:
        return chosen
    length = episode_steps or math.inf
    affordable = max(min(FREE_STEPS / length, USUAL_EPISODES), SHARE_OF_TRAINING * steps_trained / length)
    return min(max(int(affordable), FEWEST_EPISODES), MOST_EPISODES)


def score_agent(
    job: Job, folder: RunFolder, progress: Progress, code: UserCode, signals: StopSignals
) -> list[tuple[str, float, int]]:
    """Play the latest checkpoint of the folder's policy, unless it has a score, and add the means to its curves.

    Returns the new points. If it cannot be played, the run has no score, but its agent is safe and it has not failed.
    """
    config = job.config
    frameskip = job.spec.frameskip
    steps = progress.env_steps // job.frames_per_step
    lengths = [each["len"] for each in progress.recent_episodes]
    count = episodes_to_score(config.evaluation.score_episodes, steps, fmean(lengths) / frameskip if lengths else None)
    if not (count and any(folder.checkpoints.glob("*.pth"))) or signals.received:
        return []
    if not progress.new_env_steps and saved_score(CurveReader(folder.summaries).read(), "reward"):
        return []

    longest = max([progress.longest_episode, *lengths]) / frameskip * len(job.spec.agent_kinds)
    patience = max(PATIENCE * longest, min(steps, FREE_STEPS))
    setup = EvaluationSetup(
        job.make_env,
        job.spec,
        deterministic=config.evaluation.eval_deterministic,
        env_device=job.env_device,
        patience=patience,
        most_faults=config.recovery.max_restarts,
    )
    (seed,) = derive_seeds(job.seed, 0, "scoring", 1)
    # Training has shown that this many envs can exist at once.
    work = Work(
        episodes=count,
        workers=min(job.layout.num_workers, Cpus.detect().usable),
        envs_per_worker=min(job.layout.num_envs_per_worker, MOST_ENVS_PER_WORKER),
        seed=seed,
        niceness=config.layout.default_niceness,
    )
    location = {"train_dir": folder.path.parent, "experiment": folder.path.name, "policy_index": folder.policy}
    is_small = is_quicker_in_this_process(config, code.env, count) and not code.custom.names
    try:
        # One thread, because OpenMP's others hang in a process that was forked after using them.
        with restoring_torch_generator(), limited_to(1):
            with silenced():
                players = load_players(load_settings(location, "read"), MatchConfig(), job.spec, code.custom)
            episodes = play(
                setup,
                players,
                work,
                torch.device(job.layout.simulator_device or CPU),
                config.recovery.heartbeat_reporting_interval,
                signals,
                config.layout.serial_mode or is_small,
            )
    except (RunError, UsageError) as error:
        log.warning("The agent is saved, but it has no score. %s", error)
        return []
    finally:
        collect_garbage()  # Event loops and workers refer to each other, and hold the shared memory.
    if len(episodes) < count:
        if not signals.received:
            log.info(
                f"The saved agent has no score, because an episode went on for {patience:,.0f} steps. {IF_ENDLESS}"
            )
        return []

    scalars = {f"{SCORE_PREFIX}episodes": float(count)}
    for name, values in by_statistic(episodes).items():
        scalars |= episode_scalars(SCORE_PREFIX + name, values)
    assert players.loaded[0] is not None
    points = [(tag, value, players.loaded[0].env_steps) for tag, value in scalars.items()]
    with closing(Summaries(folder.summaries, players.loaded[0].env_steps)) as summaries:
        summaries.write(points)
    return points


def log_outcome(job: Job, progress: Sequence[Progress], typed: Collection[str]) -> None:
    """Log each policy's training score and best checkpoint, and the steps that went unused."""
    for index, of_policy in enumerate(progress):
        whose = f" of policy {index}" if len(progress) > 1 else ""
        scalars = of_policy.scalars()
        if (reward := of_policy.mean("reward")) is not None:
            success = "" if (rate := of_policy.mean(SUCCESS)) is None else f" and success rate {rate:.0%}"
            log.info(
                f"Training reward{whose} {score_text(reward)}{success}, "
                f"over the last {of_policy.episode_count} episodes. "
                f"The oldest of them ended {scalars[AGE_TAG]:,.0f} frames ago."
            )
        _log_best(job, job.folder_of(index), of_policy, whose, typed)
    sampled = sum(of_policy.sampled for of_policy in progress)
    learned = sum(of_policy.new_env_steps for of_policy in progress) // job.frames_per_step
    if job.is_async and sampled - learned > NOTABLE_SHARE * sampled:
        log.info(f"The envs took another {sampled - learned:,} steps that were not learned from. See --async_rl.")


def _log_best(job: Job, folder: RunFolder, progress: Progress, whose: str, typed: Collection[str]) -> None:
    saving = job.config.saving
    evaluates = job.config.evaluation.eval_every_env_steps > 0
    if any(folder.checkpoints.glob("best*.pth")):
        for best in [file for file in CheckpointStore(folder.checkpoints).files() if file.is_best][-1:]:
            source = "in evaluation" if evaluates else "over the training episodes before it"
            log.info(
                f"The best checkpoint{whose} is from {best.env_steps:,} frames. "
                f"Its {saving.save_best_metric} was {score_text(best.best_performance)} {source}."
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


def log_scores(folder: RunFolder, curves_of: Sequence[Curves], advises: bool, spec: EnvSpec) -> None:
    """Log the score of each policy's saved agent, and with `advises`, the command that gives a closer one."""
    for policy, curves in enumerate(curves_of):
        reward, rate, episodes = (saved_score(curves, name) for name in ("reward", SUCCESS, "episodes"))
        if reward and episodes:
            whose = f" of policy {policy}" if len(curves_of) > 1 else ""
            success = f", with a success rate of {rate.value:.0%}," if rate and SCORE_PREFIX + SUCCESS in curves else ""
            log.info(
                f"The saved agent{whose} scores {score_text(reward.value)}{success} "
                f"over {episodes.value:.0f} new episodes."
            )
    if advises:
        device = "" if spec.tensor_device in (None, "cpu") else f" --device={spec.tensor_device}"
        log.info(f"To score it over more episodes, run: sample-forge eval {shlex.quote(str(folder.path))}{device}")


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
        fps=sum(each.overall_fps() for each in progress),
        mean_reward=score.get("reward"),
        stopped_by=stopped_by,
        mean_reward_episodes=int(score["episodes"]) if "episodes" in score else None,
        mean_reward_age=0 if score else None,
        success_rate=score.get(SUCCESS) if reports_success else None,
        eval_reward=metrics.get("eval/reward"),
        training_reward=metrics.get(tag_of("reward")),
    )
