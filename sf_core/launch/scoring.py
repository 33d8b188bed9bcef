"""Scoring the saved agent at the end of a run, as `eval` would, once training has closed its envs."""

import gc
import logging
import math
from contextlib import closing
from statistics import fmean

from sf_core.config.playback import MatchConfig
from sf_core.envs.episodes import by_statistic
from sf_core.envs.seeds import derive_seeds, restoring_torch_generator
from sf_core.errors import RunError, UsageError
from sf_core.evaluation.command import Work, play
from sf_core.evaluation.worker import EvaluationSetup
from sf_core.experiment.folder import RunFolder
from sf_core.experiment.logs import silenced
from sf_core.experiment.players import load_players
from sf_core.experiment.scores import IF_ENDLESS
from sf_core.experiment.settings import load_settings
from sf_core.experiment.summaries import SCORE_PREFIX, CurveReader, Summaries, saved_score
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU, limited_to
from sf_core.processes.cpus import Cpus
from sf_core.stopping import StopSignals
from sf_core.training.job import Job
from sf_core.training.progress import Progress, episode_scalars

log = logging.getLogger(__name__)

FEWEST_EPISODES, USUAL_EPISODES, MOST_EPISODES = 5, 20, 100
FREE_STEPS = 5000  # that the usual episodes may take, however short the training
SHARE_OF_TRAINING = 0.05  # that further episodes may take
MOST_ENVS_PER_WORKER = 5
PATIENCE = 4  # times the longest episode of training


def episodes_to_score(wanted: int | None, steps_trained: int, episode_steps: float | None) -> int:
    """Return --score_episodes, or else as many as cost little beside the training."""
    if wanted is not None:
        return wanted
    length = episode_steps or math.inf
    affordable = max(min(FREE_STEPS / length, USUAL_EPISODES), SHARE_OF_TRAINING * steps_trained / length)
    return min(max(int(affordable), FEWEST_EPISODES), MOST_EPISODES)


def score_agent(
    job: Job, folder: RunFolder, progress: Progress, custom: CustomParts, signals: StopSignals
) -> list[tuple[str, float, int]]:
    """Play the latest checkpoint of the folder's policy, unless it has a score, and add the means to its curves.

    Returns the new points. If it cannot be played, the run has no score, but its agent is safe and it has not failed.
    """
    config, frameskip = job.config, job.spec.frameskip
    steps, lengths = progress.env_steps // job.frames_per_step, [each["len"] for each in progress.recent_episodes]
    count = episodes_to_score(config.evaluation.score_episodes, steps, fmean(lengths) / frameskip if lengths else None)
    if not (count and any(folder.checkpoints.glob("*.pth"))) or signals.received:
        return []
    if not progress.new_env_steps and saved_score(CurveReader(folder.summaries).read(), "reward"):
        return []

    longest = max([progress.longest_episode, *lengths]) / frameskip * len(job.spec.agent_kinds)
    patience = max(PATIENCE * longest, min(steps, FREE_STEPS))
    limits = config.evaluation.eval_deterministic, job.env_device, patience, config.recovery.max_restarts
    setup = EvaluationSetup(job.make_env, job.spec, *limits)
    assert config.run.seed is not None
    (seed,) = derive_seeds(config.run.seed, 0, "scoring", 1)
    # Training has shown that this many envs can exist at once.
    sizes = min(job.layout.num_workers, Cpus.detect().usable), min(job.layout.num_envs_per_worker, MOST_ENVS_PER_WORKER)
    location = {"train_dir": folder.path.parent, "experiment": folder.path.name, "policy_index": folder.policy}
    work = Work(count, *sizes, seed, config.layout.default_niceness)
    running = config.recovery.heartbeat_reporting_interval, signals, config.layout.serial_mode
    try:
        # One thread, because OpenMP's others hang in a process that was forked after using them.
        with restoring_torch_generator(), limited_to(1):
            with silenced():
                players = load_players(load_settings(location, "read"), MatchConfig(), job.spec, custom)
            episodes = play(setup, players, work, CPU, *running)
    except (RunError, UsageError) as error:
        log.warning("The agent is saved, but it has no score. %s", error)
        return []
    finally:
        gc.collect()  # event loops and workers refer to each other, and hold the shared memory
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
