"""Publishing an agent on the Hub. Only a fixed list of files is uploaded, never the rest of the run folder."""

import io
import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sf_core.config.flags import flags_of
from sf_core.config.playback import PushConfig
from sf_core.config.resolve import changes
from sf_core.config.sections import WrappersConfig
from sf_core.envs.episodes import Episode
from sf_core.envs.registry import is_label
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.agent import chosen_agent, find_agent
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoint_format import Checkpoint
from sf_core.experiment.identity import is_made_as_saved, kind_of_env, saved_identity
from sf_core.experiment.settings import Settings
from sf_core.experiment.sharing import shared_settings
from sf_core.experiment.summaries import CurveReader, scalar_event, serialized
from sf_core.experiment.trust import WITHHELD, keyed_hash
from sf_core.playback import hub
from sf_core.playback.card import CURVE_NAME, VIDEO_NAME, CardFacts, draw_curve, model_card, sample_factory_can_play
from sf_core.playback.video import label_of_agent

log = logging.getLogger(__name__)

# The files of an earlier agent in the repository, which an upload deletes.
REPLACED = re.compile(rf"checkpoint_p\d+/.*|\.summary/0/.*|{re.escape(CURVE_NAME)}|{re.escape(VIDEO_NAME)}")
SHARED_OF_A_CHECKPOINT = (
    *("model", "spaces", "model_flags", "custom_parts", "format_version", "env_steps", "train_step"),
    *("optimizer", "curr_lr", "algorithm", "best_performance", "tuning", "rating"),  # to train it further
)
SHARED_CURVES = re.compile(
    r"(reward/reward|len/len|(eval|score)/(reward|len))(_min|_max)?|\w+/(avg_)?(is_success|true_objective)"
)
FINGERPRINT_KEY = "env_fingerprint"


class Publication:
    """A pending upload. Creating it reads the checkpoints and checks the destination.

    It is created before any episode is played, so that a mistake is reported early.
    """

    def __init__(self, settings: Settings, wanted: PushConfig) -> None:
        self._settings, self._wanted = settings, wanted
        _check_flags_are_the_runs(settings)
        config, chosen = settings.config, settings.config.location.policy_index
        folders = [settings.folder.of_policy(policy) for policy in range(config.policies.num_policies or 1)]
        paths = {
            folder.policy: find_agent(folder, config.location.load_checkpoint_kind).path
            for folder in folders
            if folder.policy != chosen and any(folder.checkpoints.glob("*.pth"))
        }
        paths[chosen] = chosen_agent(config.location)
        opened = {policy: open_checkpoint(path) for policy, path in paths.items()}
        self.checkpoint = opened[chosen]

        # Policies that need each other go together. Otherwise the chosen one becomes policy 0 of a run of its own.
        unlike = any(each.get("spaces") != self.checkpoint.get("spaces") for each in opened.values())
        is_team = unlike or bool(config.policies.policy_mapping)
        sent = {policy: policy for policy in paths} if is_team else {0: chosen}
        self._files = {
            f"checkpoint_p{place}/{paths[policy].name}": _shared_part(opened[policy]) for place, policy in sent.items()
        }

        self._shared = shared_settings(settings, wanted.share)
        self._config = self._shared.values | _what_tells_the_env(settings)
        self._config |= {} if is_team else {"num_policies": 1, "with_pbt": False}
        self._config |= {"recurrence": settings.saved["recurrence"]} if "recurrence" in settings.saved else {}
        env = _env_of(self._config) if is_label(config.run.env) else config.run.env
        self._to = hub.check_destination(wanted.hf_repository, env, wanted.hf_private)
        self._check_replaces_no_other_agent()
        log.info("Will publish %s to %s%s", paths[chosen], self._to.repository, ", privately" * self._to.private)

    def check_env(self, probe: Callable[[], EnvSpec]) -> None:
        """Refuse to score the agent in an env that the user's code now makes differently. `probe` builds training's."""
        if not is_made_as_saved(self._settings.saved, probe):
            raise UsageError(
                "A card's score must be earned in the env of training, and this one differs. Pass that env."
            )

    def upload(self, video: Path | None, episodes: Sequence[Episode]) -> None:
        """Upload the config, checkpoints, curves, video and a model card with the scores of `episodes`."""
        config, checkpoint = self._settings.config, self.checkpoint
        text = (json.dumps(self._config, indent=2) + "\n").encode()
        files: hub.Files = {
            "config.json": text,
            "cfg.json": text,
            **self._files,
        }  # the Hub counts downloads by cfg.json
        if video:
            files[VIDEO_NAME] = video.read_bytes()
        files |= self._curves()
        facts = CardFacts(
            env=config.run.env,
            algo=config.algorithm.algo,
            env_steps=checkpoint["env_steps"],
            deterministic=config.evaluation.eval_deterministic,
            needs_code=is_label(config.run.env)
            or any(part != "extra_head" for part in checkpoint.get("custom_parts", ())),
            env_settings={
                name: self._config[name] for name in ("env_kwargs", "env_wrappers") if self._config.get(name)
            },
            withheld=self._shared.withheld,
            plays_in_sample_factory=sample_factory_can_play(config, checkpoint),
        )
        files["README.md"] = model_card(self._to.repository, facts, episodes, files, self._wanted).encode()

        lines = [f"  {name} ({len(data) / 1000:,.0f} kB)" for name, data in files.items()]
        hint = " --share NAME publishes such a value too." * bool(self._shared.withheld)
        log.info(
            "\n".join(["Uploading these files, and no others:", *lines, f"The config holds {self._shared}.{hint}"])
        )
        log.info("Published %s", hub.upload(self._to, files, REPLACED))

    def _curves(self) -> hub.Files:
        """Write the curves of the score anew, as far as the agent, since an event file may hold anything."""
        curves = {
            tag: [point for point in points if point.env_steps <= self.checkpoint["env_steps"]]
            for tag, points in CurveReader(self._settings.folder.summaries).read().items()
            if SHARED_CURVES.fullmatch(tag)
        }
        events = []
        for (env_steps, value, wall_time), tag in sorted((point, name) for name in curves for point in curves[name]):
            events.append(scalar_event([(tag, value)], env_steps, wall_time))
        files = {".summary/0/events.out.tfevents.0000000000": serialized(events)} if events else {}
        return files | ({CURVE_NAME: draw_curve(curves["reward/reward"])} if curves.get("reward/reward") else {})

    def _check_replaces_no_other_agent(self) -> None:
        theirs = hub.published_config(self._to.repository)
        if theirs is not None and not _is_same_env(theirs, self._config):
            raise UsageError(
                f"{self._to.repository} holds an agent for another env, or for other arguments of it "
                f"({_env_of(theirs)!s:.100}). Choose another --hf_repository, or delete that one on the Hub."
            )


def push(settings: Settings, wanted: PushConfig) -> None:
    """Run the `push` command: publish the agent, and its video if it has one, without building an env."""
    folder, publication = settings.folder, Publication(settings, wanted)
    video, label = folder.path / VIDEO_NAME, label_of_agent(publication.checkpoint["model"], settings.config)
    has_video = video.is_file() and folder.contains(video)
    shows_the_agent = has_video and label.encode() in video.read_bytes()
    if has_video and not shows_the_agent:
        log.info("%s is left out, because it was not recorded with these weights and settings.", video)
    publication.upload(video if shows_the_agent else None, [])
    log.info("The card has no score. `sample-forge enjoy --push_to_hub` plays episodes for one.")


def _check_flags_are_the_runs(settings: Settings) -> None:
    """Refuse a typed flag that would score the agent in another env than that of its training."""
    of_the_env = {"env", *flags_of(WrappersConfig, settings.family.options)}
    for name, (_, old, new) in changes(settings.config, settings.saved).items():
        is_only_named = name == "env" and (is_label(old) or is_label(new))  # `check_env` compares those
        if name in of_the_env and not is_only_named and WITHHELD not in str(old):
            raise UsageError(
                f"A card's score must be earned in the env of training. Leave out --{name}, or --push_to_hub."
            )


def _shared_part(checkpoint: Checkpoint) -> bytes:
    torch.save({key: checkpoint[key] for key in SHARED_OF_A_CHECKPOINT if key in checkpoint}, data := io.BytesIO())
    return data.getvalue()


def _what_tells_the_env(settings: Settings) -> dict[str, Any]:
    """Return the env's id or class, and a fingerprint of its arguments that only this user can compare."""
    config, identity = settings.config, saved_identity(settings.saved)
    arguments = identity.get("env"), config.flat().get("env_kwargs"), config.wrappers.env_wrappers
    fingerprint = [keyed_hash(""), keyed_hash(json.dumps(arguments, sort_keys=True))]
    return {"env_kind": kind_of_env(config.run.env, identity), FINGERPRINT_KEY: fingerprint}


def _env_of(config: dict[str, Any]) -> str:
    return str(config.get("env_kind") or str(config.get("env", "unknown")).rpartition(":")[2])


def _is_same_env(theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    if _env_of(theirs) != _env_of(ours):
        return False
    fingerprint = theirs.get(FINGERPRINT_KEY)
    if isinstance(fingerprint, list) and fingerprint[:1] == ours[FINGERPRINT_KEY][:1]:
        return fingerprint == ours[FINGERPRINT_KEY]
    return all((theirs.get(name) or None) == (ours.get(name) or None) for name in ("env_kwargs", "env_wrappers"))
