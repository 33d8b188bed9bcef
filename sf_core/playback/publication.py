"""Publishing an agent on the Hub. Only a fixed list of files is uploaded, never the rest of the run folder."""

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

# The files of an earlier agent in the repository, which an upload deletes.
REPLACED = re.compile(rf"checkpoint_p\d+/.*|\.summary/0/.*|{re.escape(CURVE_NAME)}|{re.escape(VIDEO_NAME)}")


class Publication:
    """A pending upload. Creating it reads the checkpoints and checks the destination.

    It is created before any episode is played, so that a mistake is reported early.
    """

    def __init__(self, settings: Settings, wanted: PushConfig) -> None:
        self._settings, self._wanted = settings, wanted
        config, chosen = settings.config, settings.config.location.policy_index
        folders = {
            policy: settings.folder.of_policy(policy) for policy in (*range(config.policies.num_policies or 1), chosen)
        }
        paths = {
            policy: find_agent(folder, config.location.load_checkpoint_kind).path
            for policy, folder in folders.items()
            if policy == chosen or any(folder.checkpoints.glob("*.pth"))
        }
        opened = {policy: open_checkpoint(path) for policy, path in paths.items()}
        self.checkpoint = opened[chosen]
        # Policies that need each other go together. Otherwise the chosen one becomes policy 0 of a run of its own.
        unlike = any(each.get("spaces") != self.checkpoint.get("spaces") for each in opened.values())
        self._is_team = unlike or bool(config.policies.policy_mapping)
        sent = paths if self._is_team else {0: paths[chosen]}
        # Read now: a trainer that is still running may delete the files.
        self._files = {f"checkpoint_p{policy}/{path.name}": path.read_bytes() for policy, path in sent.items()}
        self._to = hub.check_destination(wanted.hf_repository, settings.config.run.env, wanted.hf_private)
        log.info("Will publish %s to %s%s", paths[chosen], self._to.repository, ", privately" * self._to.private)

    def upload(self, video: Path | None, episodes: Sequence[Episode]) -> None:
        """Upload the config, checkpoints, summaries, video and a model card with the scores of `episodes`."""
        folder, env = self._settings.folder, self._settings.config.run.env
        alone = {} if self._is_team else {"num_policies": 1, "with_pbt": False}
        files: hub.Files = {
            "config.json": (json.dumps(self._settings.to_share() | alone, indent=2) + "\n").encode(),
            **self._files,
        }
        if video:
            files[VIDEO_NAME] = video.read_bytes()
        if curve := read_curve(folder.summaries, "reward/reward"):
            files[CURVE_NAME] = draw_curve(curve)
        # TensorBoard puts the host's name in these files' names, and a link could point at anything.
        inside = [path for path in sorted(folder.summaries.glob("events.out.tfevents.*")) if folder.contains(path)]
        for number, path in enumerate(inside):
            files[f".summary/0/events.out.tfevents.{number:010d}"] = path.read_bytes()
        needs_code = is_label(env) or any(part != "extra_head" for part in self.checkpoint.get("custom_parts", ()))
        frames, algo = self.checkpoint["env_steps"], self._settings.config.algorithm.algo
        card = model_card(self._to.repository, env, frames, episodes, files, self._wanted, needs_code, algo)
        log.info("Published %s", hub.upload(self._to, files | {"README.md": card.encode()}, REPLACED))


def push(settings: Settings, wanted: PushConfig) -> None:
    """Run the `push` command: publish the agent and any existing video, without building an env."""
    folder = settings.folder
    publication = Publication(settings, wanted)
    video = folder.path / VIDEO_NAME
    publication.upload(video if video.is_file() and folder.contains(video) else None, [])
    log.info("The card has no score. `sample-forge enjoy --push_to_hub` plays episodes for one.")
