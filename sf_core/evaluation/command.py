"""The `eval` command: score a run's agent on many envs at once."""

import logging
import math
import signal

from sf_core.config.playback import EvalConfig
from sf_core.envs.episodes import Episode
from sf_core.envs.seeds import seed_or_random
from sf_core.evaluation.wiring import wire_evaluation
from sf_core.evaluation.worker import Evaluated, EvaluationSetup
from sf_core.experiment.players import load_players
from sf_core.experiment.scores import IF_ENDLESS, Score, average_line, interval_line, player_lines, score_of, write_csv
from sf_core.experiment.settings import Settings
from sf_core.learning.weights import SharedWeights
from sf_core.models.devices import choose_device
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, CloudpickleWrapper
from sf_core.processes.cpus import Cpus
from sf_core.processes.hosts import ProcessHost
from sf_core.processes.messages import Report
from sf_core.processes.process_id import ProcessId
from sf_core.processes.resources import require_descriptors
from sf_core.processes.supervisor import supervise
from sf_core.processes.timing import Timer
from sf_core.stopping import Interrupted, StopSignals
from sf_core.training.job import UserCode
from sf_core.workers.env_probe import EnvProbe
from sf_core.workers.model_factory import ModelFactory

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
STUCK_REPORTS = 4  # in a row, without a new episode


def run_evaluation(
    settings: Settings, wanted: EvalConfig, code: UserCode
) -> tuple[Score | None, signal.Signals | None]:
    """Play the episodes and log their score. Returns it if any episode ended, and any signal that cut it short."""
    config, count = settings.config, wanted.sample_env_episodes or wanted.max_num_episodes
    device, silence_limit = choose_device(wanted.device), config.recovery.heartbeat_reporting_interval
    make_env = CloudpickledEnvFactory(settings.env_factory(code.env))
    with StopSignals() as signals:
        try:
            spec = EnvProbe(config.model, False, silence_limit, signals, str(device)).spec_of(make_env)
        except Interrupted:
            return None, signals.received
        players, weights = load_players(settings, wanted, spec, code.custom), []
        for player in filter(None, players.loaded):
            weights.append(SharedWeights(player.model))
            weights[-1].publish(player.model, 0)
        factories = [
            ModelFactory(each.spec, each.config, CloudpickleWrapper(each.custom, "The custom model"), device)
            if each
            else None
            for each in players.loaded
        ]
        workers = min(wanted.num_workers or Cpus.detect().usable, math.ceil(count / spec.games))
        require_descriptors(workers)
        seed = seed_or_random(wanted.seed)
        log.info(f"Evaluating over {count:,} episodes, seed {seed}")
        setup = EvaluationSetup(make_env, spec, factories, players.assignment, wanted.eval_deterministic, str(device))
        event_loops = wire_evaluation(setup, weights, count, workers, wanted.num_envs_per_worker, seed)
        episodes = _collect(ProcessHost(event_loops, silence_limit), count, signals)

    if 0 < len(episodes) < count:
        log.warning("Only %d of %d episodes ended, so these figures favour short ones.", len(episodes), count)
    log.info("\n".join([*player_lines(episodes, players.names), average_line(episodes)]))
    if not episodes:
        return None, signals.received
    score = score_of(episodes, first.env_steps if (first := players.loaded[0]) else 0)
    log.info(interval_line(score))
    if wanted.csv_folder_name is not None:
        path = settings.folder.path / wanted.csv_folder_name / f"eval_p{config.location.policy_index}.csv"
        write_csv(path, episodes)
        log.info("Saved %s", path)
    return score, signals.received


def _collect(host: ProcessHost, count: int, signals: StopSignals) -> list[Episode]:
    """Gather `count` episodes, in the order of the envs, not of their timing, so that a seed gives one result."""
    played: list[tuple[tuple[int, int], Episode]] = []
    counts: list[int] = []

    def handle(process: ProcessId, report: Report) -> None:
        if isinstance(report, Evaluated):
            played.extend(((host.processes.index(process), index), episode) for index, episode in report.episodes)

    def log_progress() -> None:
        counts.append(len(played))
        is_stuck = counts[-STUCK_REPORTS:] == [len(played)] * STUCK_REPORTS
        log.info("Played %d of %d episodes%s", len(played), count, f". {IF_ENDLESS}" * is_stuck)

    timer = Timer(PROGRESS_SECONDS, log_progress)

    def tick() -> bool:
        timer.tick()
        return len(played) == count

    supervise(host, signals, handle, tick)
    return [episode for _, episode in sorted(played, key=lambda pair: pair[0])]
