"""The `enjoy` command: play a run's agent in a window, into a video or for its scores, and publish it."""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from sf_core.config.commands import EnjoyConfig
from sf_core.envs.batch import EnvBatch, EnvFactory
from sf_core.envs.family import EnvContext, building
from sf_core.envs.infos import Episode
from sf_core.envs.opengl import choose_backend
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env
from sf_core.envs.seeds import restoring_global_generators, seed_global_generators, seed_or_random
from sf_core.envs.wrappers import chain_of
from sf_core.errors import RunError, UsageError
from sf_core.evaluation.episodes import Evaluation, share_out
from sf_core.evaluation.players import Players, load_players, probe_one
from sf_core.evaluation.scores import IF_ENDLESS, average_line, player_lines
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device, limited_to
from sf_core.playback.video import Video, as_rgb, label_of_agent, recording
from sf_core.playback.window import Window, display_available
from sf_core.results import score_text
from sf_core.settings.loading import Settings
from sf_core.stopping import StopSignals

log = logging.getLogger(__name__)


LONG_EPISODE_SECONDS = 15.0

DEFAULT_EPISODES = 10
DEFAULT_FPS = 30  # This applies to an env that states none.


class Screen(Protocol):
    """A destination for frames, uint8 [height, width, 3]: a window or a video."""

    def show(self, frame: np.ndarray) -> None: ...


class _StepCounter:
    """Counts the steps of one layer of an env."""

    def __init__(self, layer: Any) -> None:
        self.steps = 0
        self._step = layer.step
        layer.step = self.step

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self._step(action)


class Shown:
    """An env wrapper that sends the rendered frames to a screen after each step, and so before any reset.

    If a wrapper repeats the action and only the last frame is drawn, that frame is shown once for each repeat.
    """

    def __init__(self, env: Any, screen: Screen) -> None:
        self.env = env
        self._screen = screen
        self._ticks = _StepCounter(chain[-1]) if len(chain := chain_of(env)) > 1 else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, action: Any) -> Any:
        before = self._ticks.steps if self._ticks else 0
        result = self.env.step(action)
        drawn: Any = self.env.render()
        frames = [as_rgb(frame) for frame in (drawn if self._gives_lists(drawn) else [drawn]) if frame is not None]
        ticks = self._ticks.steps - before if self._ticks else 1
        for frame in frames + frames[-1:] * (ticks - len(frames)):
            self._screen.show(frame)
        return result

    def _gives_lists(self, frames: Any) -> bool:
        """Return whether `render` gave a list of frames, and not one frame as a nested list."""
        return isinstance(frames, list) and not (frames and isinstance(frames[0], list))


def play_episodes(
    envs: EnvBatch, players: Players, count: int | None, deterministic: bool, seed: int, stop: Callable[[int], bool]
) -> Iterator[Episode]:
    """Yield `count` finished episodes, or endless ones if it is None.

    It ends early once `stop`, given the number of frames played so far, returns True.
    """
    quotas = share_out(count, envs.spec.games) if count else [math.inf] * envs.spec.games
    models = [player.model if player else None for player in players.loaded]
    evaluation = Evaluation(envs, models, quotas, deterministic, seed, players.assignment)
    frames = 0
    logged_at = time.monotonic()
    while not evaluation.done and not stop(frames):
        if episodes := [episode for _, episode in evaluation.step()]:
            yield from episodes
            logged_at = time.monotonic()
        elif count and time.monotonic() - logged_at > LONG_EPISODE_SECONDS:
            logged_at = time.monotonic()
            log.info(
                f"The episode goes on, after {frames:,} frames in all. {IF_ENDLESS} --max_num_frames stops sooner."
            )
        frames += envs.spec.games * envs.spec.frameskip


class Played(NamedTuple):
    """The finished episodes of an `enjoy` command, the signal that stopped it, and its video."""

    episodes: list[Episode]
    stopped_by: signal.Signals | None
    video: Path | None


def run_playback(settings: Settings, playback: EnjoyConfig, env: Env, custom: CustomParts) -> Played:
    """Play episodes and log their scores, showing, recording or publishing them as `playback` asks."""
    publication = None
    if playback.push_to_hub:
        from sf_core.playback.publication import Publication  # This is slow to import, and most runs do not need it.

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
        make_env = functools.partial(settings.env_factory, env, options)
        playback = dataclasses.replace(
            playback, seed=seed, eval_deterministic=settings.config.evaluation.eval_deterministic
        )
        episodes = _play(settings.config.run.env, playback, make_env, players, video, label, signals)
    log.info("\n".join([*player_lines(episodes, players.names), average_line(episodes)]))

    if publication and signals.received is None:
        if not episodes:
            raise RunError("Nothing was published, because the card needs a score. Raise --max_num_frames.")
        publication.upload(video, episodes)
    return Played(episodes, signals.received, video)


def _play(
    name: str,
    playback: EnjoyConfig,
    factory_for: Callable[[str | None], EnvFactory],  # It takes a render mode.
    players: Players,
    video: Path | None,
    label: str,
    signals: StopSignals,
) -> list[Episode]:
    spec = players.spec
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
            scores = ", ".join(f"{name} {score_text(value)}" for name, value in episode.items() if name != "len")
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
