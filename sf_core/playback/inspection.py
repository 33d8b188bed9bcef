"""A panel beside the game, with what the agent sees, its action probabilities, its value and its score."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

import cv2
import numpy as np
import torch

from sf_core.envs.numbered import Round
from sf_core.envs.observations import LARGEST_CODE
from sf_core.envs.spaces import map_leaves
from sf_core.envs.spec import EnvSpec
from sf_core.evaluation.episodes import Choice, Evaluation
from sf_core.models.distributions import Normal
from sf_core.playback.video import Screen, enlargement
from sf_core.results import score_text

COLUMN = 300  # The panel has two columns of this width: what the agent sees, and what it makes of that.
LEAST_HEIGHT = 384
MARGIN = 10
LINE = 16
MOST_IMAGES = 6
MOST_NUMBERS = 21  # The rest of a longer vector is left out.
MOST_OPTIONS = 11  # Of a choice with more, the likeliest are shown.
MOST_ACTION_LINES = 32
PLOT_STEPS = 140
PLOT_HEIGHT = 44

BACKGROUND = (24, 24, 28)
TEXT = (235, 235, 235)
FAINT = (150, 150, 158)
BAR = (62, 84, 128)
CHOSEN = (196, 118, 24)


class _Column:
    """A column of the panel, which is filled from the top."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []

    def image(self) -> np.ndarray:
        return np.vstack(self._parts)

    def space(self, height: int) -> np.ndarray:
        """Add an empty strip, and return its part between the margins."""
        self._parts.append(np.full((height, COLUMN, 3), BACKGROUND, np.uint8))
        return self._parts[-1][:, MARGIN:-MARGIN]

    def heading(self, name: str, value: str = "") -> None:
        self.space(MARGIN // 2)
        self.line(name, value, colour=FAINT)

    def line(self, name: str, value: str, share: float = 0.0, bar: tuple = BAR, colour: tuple = TEXT) -> None:
        """Add a name and a value, over a bar that fills `share` of the width."""
        inside = self.space(LINE)
        inside[1:-1, : round(share * inside.shape[1])] = bar
        font = cv2.FONT_HERSHEY_SIMPLEX, 0.4
        right = COLUMN - MARGIN - 2 - cv2.getTextSize(value, *font, 1)[0][0]
        for text, left, ink in ((name[:28], MARGIN + 2, colour), (value, right, TEXT)):
            cv2.putText(self._parts[-1], text, (left, LINE - 4), *font, ink, 1, cv2.LINE_AA)

    def pictures(self, pictures: dict[str, np.ndarray]) -> None:
        """Add pictures under their names, side by side."""
        room = (COLUMN - 2 * MARGIN) // len(pictures)
        self.heading(" and ".join(pictures))
        resized = [_fitted(picture, room - 2) for picture in pictures.values()]
        inside = self.space(max(map(len, resized)))
        for index, picture in enumerate(resized):
            inside[: len(picture), index * room : index * room + picture.shape[1]] = picture

    def plot(self, values: np.ndarray) -> None:
        self.space(PLOT_HEIGHT)
        across = MARGIN + np.arange(len(values)) * (COLUMN - 2 * MARGIN) / PLOT_STEPS
        down = PLOT_HEIGHT - 3 - _stretched(values) * (PLOT_HEIGHT - 6)
        cv2.polylines(self._parts[-1], [np.stack([across, down], 1).astype(np.int32)], False, CHOSEN, 1, cv2.LINE_AA)


class Inspector:
    """A screen that passes the frames of each step on, beside the decision that led to them.

    It follows the first agent that `player` controls. Without `has_frames`, it shows the panel alone.
    """

    def __init__(self, screen: Screen, player: int, has_frames: bool) -> None:
        self._screen = screen
        self._player = player
        self._has_frames = has_frames
        self._frames: list[np.ndarray] = []
        self._begin(None)

    def _begin(self, played: Round | None) -> None:
        self._round = played
        self._agent: int | None = None
        self._choice: Choice | None = None
        self._values: deque[float] = deque(maxlen=PLOT_STEPS)
        self._score = 0.0

    def show(self, frame: np.ndarray) -> None:
        self._frames.append(frame)

    def finish_step(self, evaluation: Evaluation) -> None:
        """Show the frames of the step that `evaluation` has just taken."""
        if evaluation.rounds_played[0] is not self._round:
            self._begin(evaluation.rounds_played[0])
        if (choice := evaluation.choices.get(self._player)) and self._agent in (None, *choice.indices):
            self._agent = int(choice.indices[0]) if self._agent is None else self._agent
            self._choice = choice
            self._values.append(float(choice.values[self._row(choice)]))
        if self._agent is not None:
            self._score += float(evaluation.out.rewards[self._agent])
        panel = self._panel()
        for frame in self._frames if self._has_frames else [None]:
            self._screen.show(_side_by_side(frame, panel))
        self._frames.clear()

    def _row(self, choice: Choice) -> int:
        return int(np.argmax(choice.indices == self._agent))

    def _panel(self) -> list[np.ndarray]:
        if (choice := self._choice) is None:  # The other side moves first.
            return [np.full((LINE, 2 * COLUMN, 3), BACKGROUND, np.uint8)]
        row = self._row(choice)
        spec = choice.model.spec
        seen = _Column()
        keys = [field.key for field in spec.without_keys(choice.model.config.critic_obs_keys).observations.fields]
        by_field = spec.by_field(choice.obs)
        _draw_observation(seen, {key: by_field[key][row] for key in keys})
        thought = _Column()
        thought.heading("Reward so far", score_text(self._score))
        values = np.array(self._values)
        is_known = len(values) > 0 and np.isfinite(values).all()  # The env may lack a key that the critic reads.
        thought.heading("Value", score_text(values[-1]) if is_known else "unknown")
        thought.plot(values if is_known else values[:0])
        parts = choice.model.distribution(*map_leaves(torch.from_numpy, (choice.parameters, choice.obs))).marginals()
        _draw_actions(thought, spec, parts, row, choice.actions[row].tolist())
        return [seen.image(), thought.image()]


def _draw_observation(column: _Column, inputs: dict[str, np.ndarray]) -> None:
    """Draw the actor's images, two to a row, and the first numbers of its vectors."""
    column.heading("What the agent sees")
    images = [key for key, values in inputs.items() if values.ndim == 3]
    for first in range(0, min(len(images), MOST_IMAGES), 2):
        column.pictures({key: _as_picture(inputs[key]) for key in images[first : first + 2]})
    numbers = (
        (f"{key} {index}", f"{value:.4g}")
        for key, values in inputs.items()
        if key not in images
        for index, value in enumerate(values.tolist())
    )
    column.space(LINE // 2)
    for name, text in itertools.islice(numbers, MOST_NUMBERS // 3 if images else MOST_NUMBERS):
        column.line(name, text)


def _as_picture(values: np.ndarray) -> np.ndarray:
    """Convert an image, [height, width, channels], to RGB. Other channels, such as stacked frames, are grey tiles."""
    is_bytes = values.dtype == np.uint8 and values.max() > LARGEST_CODE  # Small codes would all look black.
    pixels = values if is_bytes else (255 * _stretched(values)).astype(np.uint8)
    if pixels.shape[2] == 3:
        return pixels
    across = math.ceil(math.sqrt(pixels.shape[2]))
    planes = np.pad(pixels, ((0, 0), (0, 0), (0, -pixels.shape[2] % across))).transpose(2, 0, 1)
    tiles = np.vstack([np.hstack(list(planes[first : first + across])) for first in range(0, len(planes), across)])
    return tiles[..., None].repeat(3, 2)


def _fitted(picture: np.ndarray, longest_side: int) -> np.ndarray:
    height, width = (math.ceil(side * longest_side / max(picture.shape[:2])) for side in picture.shape[:2])
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST)


def _draw_actions(column: _Column, spec: EnvSpec, parts: list, row: int, taken: list[float]) -> None:
    """Draw a bar for each option, and a line for each real number. What the agent did is highlighted."""
    column.heading("Action probabilities" if spec.actions.choices else "Action (mean, deviation)")
    for line in itertools.islice(_action_lines(spec, parts, row, taken), MOST_ACTION_LINES):
        if line:
            column.line(*line)
        else:
            column.space(LINE // 3)


def _action_lines(spec: EnvSpec, parts: list, row: int, taken: list[float]) -> Iterator[tuple]:
    names = iter(spec.action_names)
    columns = enumerate(taken)
    for part in parts:
        if isinstance(part, Normal):
            for mean, stddev in zip(part.mean[row].tolist(), part.stddev[row].tolist(), strict=True):
                column, action = next(columns)
                yield str(column), f"{action:+.2f}  ({mean:+.2f}, {stddev:.2f})"
            continue
        probabilities = part[row].tolist()
        labels = [next(names, str(option)) for option in range(len(probabilities))]
        chosen = int(next(columns)[1])
        likeliest = sorted(range(len(labels)), key=lambda option: (option != chosen, -probabilities[option]))
        for option in sorted(likeliest[:MOST_OPTIONS]):
            share = probabilities[option]
            yield labels[option], f"{share:.0%}", max(share, 0.01), CHOSEN if option == chosen else BAR
        yield ()


def _stretched(values: np.ndarray) -> np.ndarray:
    """Map the lowest value to 0 and the highest to 1."""
    values = values.astype(float)
    return (values - values.min()) / (np.ptp(values) or 1) if values.size else values


def _side_by_side(frame: np.ndarray | None, columns: list[np.ndarray]) -> np.ndarray:
    parts = list(columns)
    if frame is not None:
        factor = enlargement(*frame.shape[:2])
        parts.insert(0, frame.repeat(factor, 0).repeat(factor, 1))
    height = max(LEAST_HEIGHT, *map(len, parts))
    canvas = np.full((height, sum(part.shape[1] for part in parts), 3), BACKGROUND, np.uint8)
    left = 0
    for part in parts:
        canvas[: len(part), left : left + part.shape[1]] = part
        left += part.shape[1]
    return canvas
