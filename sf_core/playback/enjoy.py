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
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym

from sf_core.config.commands import EnjoyConfig
from sf_core.envs.batch import EnvFactory
from sf_core.envs.family import EnvContext, building
from sf_core.envs.infos import Episode
from sf_core.envs.numbered import ENDLESS, NumberedEnvs, share_of_rounds
from sf_core.envs.opengl import choose_backend
from sf_core.envs.probe import probe_env
from sf_core.envs.registry import Env
from sf_core.envs.seeds import restoring_global_generators, seed_global_generators, seed_or_random
from sf_core.envs.simulators import build_env, reusing_simulators
from sf_core.envs.wrappers import chain_of
from sf_core.errors import RunError, UsageError
from sf_core.evaluation.episodes import Evaluation
from sf_core.evaluation.players import Players, load_players, probe_one
from sf_core.evaluation.scores import IF_ENDLESS, average_line, player_lines
from sf_core.models.custom import CustomParts
from sf_core.models.devices import choose_device, limited_to
from sf_core.playback.video import Screen, Video, as_rgb, label_of_agent, recording
from sf_core.playback.window import Window, display_available
from sf_core.results import score_text
from sf_core.settings.loading import Settings
from sf_core.stopping import StopSignals

if TYPE_CHECKING:
    from sf_core.playback.inspection import Inspector

log = logging.getLogger(__name__)


LONG_EPISODE_SECONDS = 15.0

DEFAULT_EPISODES = 10
DEFAULT_FPS = 30  # This applies to an env that states none.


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
    evaluation: Evaluation,
    frames_per_step: int,
    stop: Callable[[int], bool],
    inspector: "Inspector | None",
    warns: bool,
) -> Iterator[Episode]:
    """Yield the episodes as they end, until they are done or `stop`, given the frames played so far, returns True.

    With `warns`, a long episode is reported.
    """
    frames = 0
    logged_at = time.monotonic()
    while not evaluation.done and not stop(frames):
        ended = evaluation.step()
        if inspector:
            inspector.finish_step(evaluation)
        if ended:
            yield from (episode for _, episode in ended)
            logged_at = time.monotonic()
        elif warns and time.monotonic() - logged_at > LONG_EPISODE_SECONDS:
            logged_at = time.monotonic()
            log.info(
                f"The episode goes on, after {frames:,} frames in all. {IF_ENDLESS} --max_num_frames stops sooner."
            )
        frames += frames_per_step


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
    with StopSignals() as signals, limited_to(1), restoring_global_generators(), reusing_simulators():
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
    if video and not (spec.can_draw or playback.inspect):
        remedy = "Have its factory set that mode." if spec.is_simulator else "Use a single env that has one."
        raise UsageError(f"{name} cannot be recorded: it has no rgb_array render mode. {remedy}")
    windowed = not (video or playback.no_render) and _window_possible(spec.can_draw or playback.inspect)
    count = playback.max_num_episodes or (ENDLESS if windowed else DEFAULT_EPISODES)
    draws = spec.can_draw and bool(video or windowed)
    if draws and spec.uses_mujoco:
        choose_backend()

    episodes: list[Episode] = []
    envs = NumberedEnvs(spec, count, [share_of_rounds(count, spec, 0, 1)], playback.seed or 0)
    context = EnvContext(seed=envs.rounds[0].seed, device=str(device))
    with building(context):
        made = build_env(factory_for("rgb_array_list" if draws else None))
    with (
        _screen(made, playback, video, label, name if windowed else None) as screen,
        contextlib.closing(envs),
    ):
        inspector = _inspector(screen, players, draws) if screen and playback.inspect else None
        shown_on = inspector or screen
        envs.add(lambda: Shown(made, shown_on) if shown_on and draws else made, context)
        models = [player.model if player else None for player in players.loaded]
        evaluation = Evaluation(envs, models, bool(playback.eval_deterministic), players.assignment, bool(inspector))

        def stop(frames: int) -> bool:
            dismissed = isinstance(screen, Window) and screen.dismissed
            return dismissed or signals.received is not None or frames >= (playback.max_num_frames or math.inf)

        for episode in play_episodes(evaluation, spec.games * spec.frameskip, stop, inspector, count != ENDLESS):
            episodes.append(episode)
            scores = ", ".join(f"{name} {score_text(value)}" for name, value in episode.items() if name != "len")
            log.info("Episode %d: %s, %d frames", len(episodes), scores, episode["len"])
            if isinstance(screen, Video) and playback.video_frames < 0:
                screen.most_frames = screen.frames
    return episodes


def _inspector(screen: Screen, players: Players, has_frames: bool) -> "Inspector":
    from sf_core.playback.inspection import Inspector  # Only this needs OpenCV.

    if not any(players.loaded):
        raise UsageError("--inspect shows what an agent thinks, and every player is random. Name one in --players.")
    return Inspector(screen, next(index for index, player in enumerate(players.loaded) if player), has_frames)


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
