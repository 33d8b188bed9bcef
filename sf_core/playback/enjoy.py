"""The `enjoy` command: play a run's agent in a window, into a video or for its scores, and publish it."""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

from sf_core.config.playback import EnjoyConfig
from sf_core.envs.batch import EnvBatch, EnvFactory
from sf_core.envs.context import EnvContext, building
from sf_core.envs.episodes import Episode
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env
from sf_core.envs.seeds import restoring_global_generators, seed_global_generators, seed_or_random
from sf_core.envs.spec import EnvSpec
from sf_core.envs.wrappers import chain_of
from sf_core.errors import RunError, UsageError
from sf_core.experiment.agent import probe_one
from sf_core.experiment.players import Players, load_players
from sf_core.experiment.scores import average_line, player_lines
from sf_core.experiment.settings import Settings
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device, limited_to
from sf_core.playback.opengl import choose_backend
from sf_core.playback.playing import Shown, play_episodes
from sf_core.playback.video import Video, label_of_agent, recording
from sf_core.playback.window import Window, display_available
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)

DEFAULT_EPISODES = 10
DEFAULT_FPS = 30  # for an env that states none


class Played(NamedTuple):
    """The finished episodes of an `enjoy` command, the signal that stopped it, and its video."""

    episodes: list[Episode]
    stopped_by: signal.Signals | None
    video: Path | None


def run_playback(settings: Settings, playback: EnjoyConfig, env: Env, custom: CustomParts) -> Played:
    """Play episodes and log their scores, showing, recording or publishing them as `playback` asks."""
    publication = None
    if playback.push_to_hub:
        from sf_core.playback.publication import Publication  # slow to import, and most runs do not need it

        publication = Publication(settings, playback)

    video = settings.folder.path / f"{playback.video_name.removesuffix('.mp4')}.mp4" if playback.records else None
    seed = seed_or_random(playback.seed)
    with StopSignals() as signals, limited_to(1), restoring_global_generators():
        seed_global_generators(seed % 2**32)
        device = str(choose_device(playback.device))
        if publication:
            publication.check_env(lambda: probe_env(settings.env_factory(env), settings.config.model, device))
        spec, options = probe_one(settings, env, device)
        players = load_players(settings, playback, spec, custom, publication.checkpoint if publication else None)
        first = None if playback.players else players.loaded[0]
        label = label_of_agent(first.weights, settings.config) if video and first else ""
        make_env, playback = (
            functools.partial(settings.env_factory, env, options),
            dataclasses.replace(playback, seed=seed, eval_deterministic=settings.config.evaluation.eval_deterministic),
        )
        episodes = _play(settings.config.run.env, playback, make_env, spec, players, video, label, signals)
    log.info("\n".join([*player_lines(episodes, players.names), average_line(episodes)]))

    if publication and signals.received is None:
        if not episodes:
            raise RunError("Nothing was published, because the card needs a score. Raise --max_num_frames.")
        publication.upload(video, episodes)
    return Played(episodes, signals.received, video)


def _play(
    name: str,
    playback: EnjoyConfig,
    factory_for: Callable[[str | None], EnvFactory],  # takes a render mode
    spec: EnvSpec,
    players: Players,
    video: Path | None,
    label: str,
    signals: StopSignals,
) -> list[Episode]:
    device = choose_device(playback.device)
    for player in filter(None, players.loaded):
        player.model.to(device)
    if video and not spec.can_draw:
        raise UsageError(f"{name} cannot be recorded: it has no rgb_array render mode. Use a single env that has one.")
    windowed = not (video or playback.no_render) and _window_possible(spec.can_draw)
    count = playback.max_num_episodes or (None if windowed else DEFAULT_EPISODES)

    episodes: list[Episode] = []
    context = EnvContext(seed=playback.seed or 0, device=str(device))
    if (video or windowed) and spec.uses_mujoco:
        choose_backend()
    with building(context):
        made = factory_for("rgb_array_list" if video or windowed else None)()
    with (
        _screen(made, playback, video, label, name if windowed else None) as screen,
        contextlib.closing(EnvBatch(spec, 1)) as envs,
    ):
        envs.add(lambda: made if screen is None else Shown(made, screen), context)

        def stop(frames: int) -> bool:
            dismissed = isinstance(screen, Window) and screen.dismissed
            return dismissed or signals.received is not None or frames >= (playback.max_num_frames or math.inf)

        for episode in play_episodes(envs, players, count, bool(playback.eval_deterministic), context.seed, stop):
            episodes.append(episode)
            scores = ", ".join(f"{name} {value:.2f}" for name, value in episode.items() if name != "len")
            log.info("Episode %d: %s, %d frames", len(episodes), scores, episode["len"])
            if isinstance(screen, Video) and playback.video_frames < 0:
                screen.most_frames = screen.frames
    return episodes


def _window_possible(can_draw: bool) -> bool:
    if not can_draw:
        log.info("The env has no rgb_array render mode, so only scores are shown.")
        return False
    if not display_available():
        log.info("There is no display, so only scores are shown. --save_video records the agent instead.")
        return False
    return True


@contextlib.contextmanager
def _screen(
    env: gym.Env, playback: EnjoyConfig, video: Path | None, label: str, window_title: str | None
) -> Iterator[Video | Window | None]:
    """Yield where the frames go: a video, a window, or None."""
    # A frame is shown for each tick of the innermost env, so its rate comes first.
    rates = ((getattr(layer, "metadata", None) or {}).get("render_fps") for layer in reversed(chain_of(env)))
    fps = playback.fps or next(filter(None, rates), DEFAULT_FPS)
    if video:
        with recording(video, fps, math.inf if playback.video_frames < 0 else playback.video_frames, label) as recorder:
            yield recorder
        log.info("Saved %s (%.0f s)", video, recorder.frames / fps)
    elif window_title:
        log.info("Close the window, or press Escape in it, to stop.")
        with contextlib.closing(Window(window_title, fps)) as window:
            yield window
    else:
        yield None
