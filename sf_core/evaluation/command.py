"""The `eval` command: score a run's agent on many envs at once."""

import dataclasses
import logging
import signal
from typing import NamedTuple

import torch

from sf_core.config.commands import EvalConfig
from sf_core.envs.gymnasium_envs import is_plain_python
from sf_core.envs.infos import Episode
from sf_core.envs.numbered import rounds_needed
from sf_core.envs.registry import GYMNASIUM
from sf_core.envs.seeds import seed_or_random
from sf_core.evaluation.players import Players, load_players
from sf_core.evaluation.scores import IF_ENDLESS, Score, average_line, interval_line, player_lines, score_of, write_csv
from sf_core.evaluation.worker import Evaluated, EvaluationSetup, wire_evaluation
from sf_core.learning.weights import SharedWeights
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, CloudpickleWrapper
from sf_core.processes.event_loop import Timer
from sf_core.processes.hosts import Host, open_host
from sf_core.processes.machine import Cpus, require_descriptors
from sf_core.processes.messages import ProcessId, Report
from sf_core.processes.supervisor import supervise
from sf_core.settings.loading import Settings
from sf_core.stopping import Interrupted, StopSignals
from sf_core.storage.folder import TYPED_KEY
from sf_core.training.job import UserCode
from sf_core.workers.env_probe import EnvProbe
from sf_core.workers.messages import ModelFactory

log = logging.getLogger(__name__)

USUAL_ENVS = 8
ENVS_WITH_IMAGES = 4  # These take more memory, and longer to start.
PROGRESS_SECONDS = 5.0
STUCK_REPORTS = 4  # This many reports in a row without a new episode suggest that one never ends.


class Work(NamedTuple):
    """How many episodes are played, on how many envs, from which seed, and at which niceness."""

    episodes: int
    workers: int
    envs_per_worker: int
    seed: int
    niceness: int = 0


def run_evaluation(
    settings: Settings, options: EvalConfig, code: UserCode, serial: bool
) -> tuple[Score | None, signal.Signals | None]:
    """Play the episodes and log their score. Returns it if they all ended, and any signal that cut it short."""
    config = settings.config
    count = options.sample_env_episodes or options.max_num_episodes
    device = choose_device(options.device)
    silence_limit = config.recovery.heartbeat_reporting_interval
    make_env = CloudpickledEnvFactory(settings.env_factory(code.env))
    # A run that was given one env may have an env whose second copy would wait for the first.
    typed = settings.saved.get(TYPED_KEY, {})
    is_alone = typed.get("num_workers") == typed.get("num_envs_per_worker") == (options.num_workers or 1) == 1
    with StopSignals() as signals:
        try:
            probe = EnvProbe(config.model, serial, silence_limit, signals, str(device))
            spec = probe.spec_of(make_env, settings.family is GYMNASIUM and not is_alone)
        except Interrupted:
            return None, signals.received
        players = load_players(settings, options, spec, code.custom)
        seed = seed_or_random(options.seed)
        log.info(f"Evaluating over {count:,} episodes, seed {seed}")
        envs_per_worker = options.num_envs_per_worker or (ENVS_WITH_IMAGES if spec.has_images else USUAL_ENVS)
        sizes = options.num_workers or Cpus.detect().usable, envs_per_worker
        setup = EvaluationSetup(make_env, spec, config.evaluation.eval_deterministic, str(device))
        setup = dataclasses.replace(setup, shares_generators=is_plain_python(config, code.env))
        if spec.is_simulator:  # A process builds only one.
            sizes = options.num_workers or (1 if spec.fills_its_device else sizes[0]), 1
        work = Work(count, *((1, 1) if is_alone or spec.has_one_copy else sizes), seed)
        episodes = play(setup, players, work, device, silence_limit, signals, serial)

    if 0 < len(episodes) < count:
        log.info(
            "Only %d of %d episodes ended, and those are the short ones, so there is no score.", len(episodes), count
        )
        return None, signals.received
    log.info("\n".join([*player_lines(episodes, players.names), average_line(episodes)]))
    if not episodes:
        return None, signals.received
    score = score_of(episodes, first.env_steps if (first := players.loaded[0]) else 0)
    log.info(interval_line(score))
    if options.csv_folder_name is not None:
        path = settings.folder.path / options.csv_folder_name / f"eval_p{config.location.policy_index}.csv"
        write_csv(path, episodes)
        log.info("Saved %s", path)
    return score, signals.received


def play(
    setup: EvaluationSetup,
    players: Players,
    work: Work,
    device: torch.device,
    silence_limit: float,
    signals: StopSignals,
    serial: bool = False,
) -> list[Episode]:
    """Have the players play in the setup's env. There are fewer episodes than asked for if that was cut short."""
    weights = []
    factories: list[ModelFactory | None] = []
    for player in players.loaded:
        if player:
            weights.append(SharedWeights(player.model))
            weights[-1].publish(player.model, 0)
        custom = CloudpickleWrapper(player.custom if player else CustomParts(), "The custom model")
        factories.append(ModelFactory(player.spec, player.config, custom, device) if player else None)
    setup = dataclasses.replace(setup, spec=players.spec, models=factories, assignment=players.assignment)
    workers = 1 if serial else min(work.workers, rounds_needed(work.episodes, setup.spec))
    require_descriptors(workers)
    event_loops = wire_evaluation(setup, weights, work.episodes, workers, work.envs_per_worker, work.seed)
    for event_loop in event_loops:
        event_loop.niceness = work.niceness
    # A simulator starts slowly, and its episodes all end together.
    hint = "" if setup.spec.is_simulator else f". {IF_ENDLESS}"
    return _collect(open_host(event_loops, serial, silence_limit), work.episodes, signals, hint)


def _collect(host: Host, count: int, signals: StopSignals, hint: str) -> list[Episode]:
    """Gather `count` episodes, in the order of their numbers. The log shows `hint` once none has come for long."""
    played: dict[int, Episode] = {}
    counts: list[int] = []
    given_up: list[ProcessId] = []

    def handle(process: ProcessId, report: Report) -> None:
        if isinstance(report, Evaluated):
            played.update(report.episodes)
            given_up.extend([process] if report.complete and not report.episodes else [])

    def log_progress() -> None:
        counts.append(len(played))
        is_stuck = counts[-STUCK_REPORTS:] == [len(played)] * STUCK_REPORTS
        log.info("Played %d of %d episodes%s", len(played), count, hint if is_stuck else "")

    timer = Timer(PROGRESS_SECONDS, log_progress)

    def tick() -> bool:
        timer.tick()
        return len(played) == count or bool(given_up)

    supervise(host, signals, handle, tick)
    return [played[number] for number in sorted(played)]
