"""Publishing an agent, which is a fixed list of files. Nothing else in a run folder leaves the machine."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from sf_core.config.playback import PushConfig
from sf_core.envs.episodes import Episode
from sf_core.envs.registry import is_label
from sf_core.experiment.agent import find_agent
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.settings import Settings
from sf_core.experiment.summaries import read_curve
from sf_core.playback import hub
from sf_core.playback.card import CURVE_NAME, VIDEO_NAME, draw_curve, model_card

log = logging.getLogger(__name__)

# An earlier agent's files must not linger.
REPLACED = re.compile(rf"checkpoint_p\d+/.*|\.summary/0/.*|{re.escape(CURVE_NAME)}|{re.escape(VIDEO_NAME)}")


class Publication:
    """Made before any episode is played, so that what can be refused is refused first."""

    def __init__(self, settings: Settings, wanted: PushConfig, checkpoint: Path) -> None:
        self._settings, self._wanted, self._name = settings, wanted, checkpoint.name
        # Policies that need each other go together. Otherwise the chosen one becomes policy 0 of a run of its own.
        self._team = _team_of(settings)
        # Read now: a trainer that is still running may delete the file.
        self._contents, self._bytes = open_checkpoint(checkpoint), checkpoint.read_bytes()
        self._to = hub.check_destination(wanted.hf_repository, settings.config.run.env, wanted.hf_private)
        log.info("Will publish to %s%s", self._to.repository, ", privately" if self._to.private else "")

    def upload(self, video: Path | None, episodes: Sequence[Episode]) -> None:
        folder, env = self._settings.folder, self._settings.config.run.env
        alone = {} if self._team else {"num_policies": 1, "with_pbt": False}
        files: hub.Files = {
            "config.json": (json.dumps(self._settings.to_share() | alone, indent=2) + "\n").encode(),
            **(self._team or {f"checkpoint_p0/{self._name}": self._bytes}),
        }
        if video:
            files[VIDEO_NAME] = video
        if curve := read_curve(folder.summaries, "reward/reward"):
            files[CURVE_NAME] = draw_curve(curve)
        # TensorBoard puts the host's name in these files' names, and a link could point at anything.
        inside = [path for path in sorted(folder.summaries.glob("events.out.tfevents.*")) if folder.contains(path)]
        for number, path in enumerate(inside):
            files[f".summary/0/events.out.tfevents.{number:010d}"] = path
        needs_code = is_label(env) or any(part != "extra_head" for part in self._contents.get("custom_parts", ()))
        frames = self._contents["env_steps"]
        card = model_card(self._to.repository, env, frames, episodes, files, self._wanted, needs_code)
        log.info("Published %s", hub.upload(self._to, files | {"README.md": card.encode()}, REPLACED))


def _team_of(settings: Settings) -> hub.Files:
    """A checkpoint of every policy, if they play different agents. Otherwise nothing."""
    config, files, spaces = settings.config, {}, []
    for policy in range(config.policies.num_policies or 1):
        folder = settings.folder.of_policy(policy)
        if policy == config.location.policy_index or any(folder.checkpoints.glob("*.pth")):
            path = find_agent(folder, config.location.load_checkpoint_kind).path
            files[f"checkpoint_p{policy}/{path.name}"] = path.read_bytes()
            spaces.append(open_checkpoint(path).get("spaces"))
    return {**files} if config.policies.policy_mapping or any(each != spaces[0] for each in spaces) else {}


def push(settings: Settings, wanted: PushConfig) -> None:
    """The `push` command, which builds no env."""
    folder = settings.folder
    publication = Publication(settings, wanted, find_agent(folder, settings.config.location.load_checkpoint_kind).path)
    video = folder.path / VIDEO_NAME
    publication.upload(video if video.is_file() and folder.contains(video) else None, [])
    log.info("The card has no score. `sample-forge enjoy --push_to_hub` plays episodes for one.")
