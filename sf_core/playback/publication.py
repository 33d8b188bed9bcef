"""The fixed list of files that a published agent consists of. Nothing else in a run folder leaves the machine."""

import json
from collections.abc import Sequence
from pathlib import Path

from sf_core.envs.episodes import Episode
from sf_core.experiment.checkpoints import CheckpointFile
from sf_core.experiment.settings import Settings
from sf_core.experiment.summaries import read_curve
from sf_core.playback.card import CURVE_NAME, VIDEO_NAME, draw_curve, model_card

Files = dict[str, Path | bytes]  # by path in the repository

REPLACED_PREFIXES = ("checkpoint_p0/", ".summary/0/", CURVE_NAME)  # an earlier agent's files must not linger


def files_to_publish(
    settings: Settings,
    checkpoint: CheckpointFile,
    weights: bytes,
    video: Path,
    episodes: Sequence[Episode],
    repository: str,
    needs_code: bool,
) -> Files:
    folder = settings.folder
    curve = read_curve(folder.summaries, "reward/reward")
    card = model_card(repository, settings.config.run.env, checkpoint.env_steps, episodes, bool(curve), needs_code)
    files: Files = {
        "README.md": card.encode(),
        "config.json": (json.dumps(settings.to_share(), indent=2) + "\n").encode(),
        f"checkpoint_p0/{checkpoint.path.name}": weights,
        VIDEO_NAME: video,
    }
    if curve:
        files[CURVE_NAME] = draw_curve(curve)
    # TensorBoard puts the host's name in these files' names, and a link could point at anything.
    inside = [path for path in sorted(folder.summaries.glob("events.out.tfevents.*")) if folder.contains(path)]
    for number, path in enumerate(inside):
        files[f".summary/0/events.out.tfevents.{number:010d}"] = path
    return files
