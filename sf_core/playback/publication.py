"""Publishing an agent on the Hub, with its model card.

Only a fixed list of files is uploaded, never the rest of the run folder."""

import io
import json
import logging
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
from gymnasium import spaces
from huggingface_hub import EvalResult, ModelCardData
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sf_core.config import sample_factory
from sf_core.config.algorithm import AlgorithmSpec
from sf_core.config.commands import PushConfig
from sf_core.config.flags import flags_of
from sf_core.config.sections import Config, WrappersConfig
from sf_core.envs.infos import Episode
from sf_core.envs.registry import family_of, is_label
from sf_core.envs.spaces import leaves
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.evaluation.players import chosen_agent
from sf_core.models.encoders import fields_by_encoder
from sf_core.models.normalizers import EPSILON
from sf_core.playback import hub
from sf_core.playback.hub import plain_name
from sf_core.playback.video import label_of_agent
from sf_core.results import score_text
from sf_core.settings.algorithms import DEFAULT_ALGORITHM, AlgorithmConfig
from sf_core.settings.env_files import public_name
from sf_core.settings.identity import is_made_as_saved, kind_of_env, saved_identity
from sf_core.settings.loading import Settings
from sf_core.settings.sharing import shared_settings
from sf_core.settings.trust import WITHHELD, keyed_hash
from sf_core.storage.checkpoint_format import Checkpoint
from sf_core.storage.checkpoints import find_agent, open_checkpoint
from sf_core.storage.summaries import CurveReader, Point, scalar_event, serialized

log = logging.getLogger(__name__)


VIDEO_NAME = "replay.mp4"  # The Hub shows a video of this name as a preview.
CURVE_NAME = "learning_curve.png"
OWN_CODE = """
The env or the model is its author's own code, which is not stored here. In place of `sample-forge`, run a script that
passes that code to `sf_core.main`.
"""
OWN_FILES = """
The env is described by its author's own files, which are not stored here. Give their path as `--env`.
"""
NOT_IN_SAMPLE_FACTORY = """
Sample Factory cannot play this agent, whatever the Hub's own snippet says.
"""

# The files of an earlier agent in the repository, which an upload deletes.
REPLACED = re.compile(rf"checkpoint_p\d+/.*|\.summary/0/.*|{re.escape(CURVE_NAME)}|{re.escape(VIDEO_NAME)}")
SHARED_OF_A_CHECKPOINT = (
    *("model", "spaces", "model_flags", "custom_parts", "format_version", "env_steps", "train_step"),
    # These let others train it further.
    *("optimizer", "curr_lr", "algorithm", "best_performance", "tuning", "rating"),
)
SHARED_CURVES = re.compile(
    r"(reward/reward|len/len|(eval|score)/(reward|len))(_min|_max)?|\w+/(avg_)?(is_success|true_objective)"
)
FINGERPRINT_KEY = "env_fingerprint"


@dataclass(frozen=True)
class CardFacts:
    """What a card says of an agent, besides its scores."""

    env: str
    algorithm: AlgorithmSpec = DEFAULT_ALGORITHM
    env_steps: int = 0
    deterministic: bool = False
    needs_code: bool = False
    needs_files: bool = False
    env_settings: Mapping[str, Any] = field(default_factory=dict)  # These are as they are published.
    withheld: Sequence[str] = ()
    plays_in_sample_factory: bool = True


def sample_factory_can_play(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether an agent has none of the features that Sample Factory lacks. docs/migration.md lists them."""
    model = config.model
    spec = EnvSpec.from_plain(checkpoint["spaces"]) if "spaces" in checkpoint else None
    ours_alone = [
        config.section(AlgorithmConfig).algo != sample_factory.DEFAULTS["algo"],
        checkpoint.get("custom_parts") or is_label(config.run.env) or ":" in config.run.env,
        model.encoder_conv_architecture == "convnet_tiny" or model.rnn_skip or config.flat().get("smooth_resize"),
        model.use_rnn and model.rnn_type == "attention",
        model.use_last_action or model.use_last_reward,
        model.is_relative and any(map(_needs_no_epsilon, checkpoint["model"].items())),
        model.obs_keys or model.critic_obs_keys or model.grid_keys,
        config.wrappers.env_wrappers or config.flat().get("env_kwargs"),
        family_of(config.run.env).is_file(config.run.env),
        set(_flags_of_the_task(config)).difference(sample_factory.FLAG_NAMES),
    ]
    if spec is not None:
        boxes = (leaf for _, leaf in leaves(spec.action_space) if isinstance(leaf, spaces.Box))
        ours_alone += [
            model.rescale_actions and any((box.low != -1).any() or (box.high != 1).any() for box in boxes),
            any(len(group) > 1 for group in fields_by_encoder(spec.fields, model)),
            spec.masks or not all(isinstance(field.space, spaces.Box) for field in spec.observations.fields),
        ]
    return not any(ours_alone)


def _flags_of_the_task(config: Config) -> list[str]:
    """List the changed flags of the env that a reader of the score should know of, such as an easier level."""
    flags = flags_of(type(config.env_options))
    values = config.flat()
    return [name for name, each in flags.items() if each.shared and not each.replaces and values[name] != each.default]


def _needs_no_epsilon(weight: tuple[str, Any]) -> bool:
    """Return whether this is a variance of observations that Sample Factory's epsilon would change by a tenth."""
    name, values = weight
    is_variance = name.startswith("obs_normalizer.") and name.endswith(".running_var")
    return is_variance and bool(((values > 0) & (values < 10 * EPSILON)).any())


def model_card(
    repository: str,
    facts: CardFacts,
    episodes: Sequence[Episode],
    files: Collection[str],  # These are the repository's other files.
    options: PushConfig,
) -> str:
    """Compose the repository's README.md: the Hub's metadata, the scores, and the commands that use the agent."""
    env = facts.env
    env_steps = facts.env_steps
    tags = ["deep-reinforcement-learning", "reinforcement-learning", "sample-factory", "sample-forge"]
    tags += [] if is_label(env) else [_dataset(env)]
    results = [_leaderboard_entry(env, episodes)] if episodes else None
    metadata = ModelCardData(
        library_name="sample-factory", tags=tags, model_name=facts.algorithm.name, eval_results=results
    )

    named = [f"--env={env}"] if env.isprintable() and not is_label(env) else []
    run = shlex.join([f"--experiment={repository.rpartition('/')[2]}", *named])
    enjoy = f"python -m {options.enjoy_script}" if options.enjoy_script else "sample-forge enjoy"
    train = f"python -m {options.train_script}" if options.train_script else "sample-forge train"
    video = f" [Watch it play.]({VIDEO_NAME})" if VIDEO_NAME in files else ""
    curve = f"![Mean episode reward against frames]({CURVE_NAME})\n\n" if CURVE_NAME in files else ""
    title = _inline(env)
    caveat = OWN_CODE if facts.needs_code and not options.enjoy_script else ""
    caveat += OWN_FILES if facts.needs_files else ""
    caveat += "" if facts.plays_in_sample_factory else NOT_IN_SAMPLE_FACTORY
    acting = "takes the most likely action" if facts.deterministic else "samples its actions"
    arguments = "".join(
        f" Its {name} {'are' if name.endswith('s') else 'is'} `{_inline(json.dumps(value))}`."
        for name, value in facts.env_settings.items()
    )
    withheld = " Give your own values for those that are withheld." if facts.withheld else ""
    trained = (
        f"Trained with {facts.algorithm.title} for {env_steps:,} frames" if env_steps else "Cloned from demonstrations"
    )
    return f"""---
{metadata.to_yaml()}
---

# An agent for `{title}`

{trained}, and published with sample-forge. It {acting}.{arguments}{withheld}{video}

{_scores(episodes) if episodes else ""}{curve}## Use it

sample-forge is not on a package index. Get its source, and install it by running `pip install '.[mujoco,atari]'` in
that folder. Then download the agent, and watch it or train it further:

```sh
{shlex.join(["sample-forge", "pull", repository])}
{enjoy} {run}
{train} {run} --train_for_env_steps={2 * env_steps or 1_000_000}
```
{caveat}"""


def _inline(text: str) -> str:
    """Make the user's text safe to stand between backticks."""
    return " ".join(text.replace("`", "'").split())[:500]


def _leaderboard_entry(env: str, episodes: Sequence[Episode]) -> EvalResult:
    """Build the result that the Hub's reinforcement-learning leaderboards read."""
    return EvalResult(
        task_type="reinforcement-learning",
        task_name="reinforcement-learning",
        dataset_type=_dataset(env),
        dataset_name=env,
        metric_type="mean_reward",
        metric_name="mean_reward",
        metric_value=_mean_and_spread(episodes, "true_objective"),
        verified=False,
    )


def _dataset(env: str) -> str:
    """Convert the env's name to one that the Hub accepts as a data set's id."""
    env = env.rpartition(":")[2]
    return env if re.fullmatch(r"([\w-]+/)?[\w.-]+", env, re.ASCII) else plain_name(env)


def _scores(episodes: Sequence[Episode]) -> str:
    return f"""| Over {len(episodes)} episodes | Mean +/- standard deviation |
|-|-|
| True objective (the reward without shaping) | {_mean_and_spread(episodes, "true_objective")} |
| Reward | {_mean_and_spread(episodes, "reward")} |

"""


def draw_curve(points: Sequence[Point]) -> bytes:
    """Plot the training reward against frames, and return it as a PNG."""
    figure = Figure(figsize=(7, 3.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.plot([point.env_steps for point in points], [point.value for point in points], marker=".", markersize=3)
    axes.set(xlabel="Frames", ylabel="Mean episode reward in training", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _mean_and_spread(episodes: Sequence[Episode], statistic: str) -> str:
    values = [episode.get(statistic, episode["reward"]) for episode in episodes]
    return f"{score_text(fmean(values))} +/- {score_text(pstdev(values))}"


class Publication:
    """A pending upload. Creating it reads the checkpoints and checks the destination.

    It is created before any episode is played, so that a mistake is reported early.
    """

    def __init__(self, settings: Settings, options: PushConfig) -> None:
        self._settings = settings
        self._options = options
        _check_flags_are_the_runs(settings)
        config = settings.config
        chosen = settings.config.location.policy_index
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

        self._shared = shared_settings(settings, options.share)
        self._config = self._shared.values | _what_tells_the_env(settings)
        self._config |= {} if is_team else {"num_policies": 1, "with_pbt": False}
        self._config |= {"recurrence": settings.saved["recurrence"]} if "recurrence" in settings.saved else {}
        env = _env_of(self._config) if is_label(config.run.env) else self._config["env"]
        self._to = hub.check_destination(options.hf_repository, env, options.hf_private)
        self._check_replaces_no_other_agent()
        log.info(
            "Will publish %s to %s%s", paths[chosen], self._to.repository, ", privately" if self._to.private else ""
        )

    def check_env(self, probe: Callable[[], EnvSpec]) -> None:
        """Refuse to score the agent in an env that the user's code now makes differently. `probe` builds training's."""
        if not is_made_as_saved(self._settings, probe):
            raise UsageError(
                "A card's score must be earned in the env of training, and this one differs. Pass that env."
            )

    def upload(self, video: Path | None, episodes: Sequence[Episode]) -> None:
        """Upload the config, checkpoints, curves, video and a model card with the scores of `episodes`."""
        config = self._settings.config
        checkpoint = self.checkpoint
        text = (json.dumps(self._config, indent=2) + "\n").encode()
        files: hub.Files = {
            "config.json": text,
            "cfg.json": text,
            **self._files,
        }  # The Hub counts downloads by cfg.json.
        if video:
            files[VIDEO_NAME] = video.read_bytes()
        files |= self._curves()
        told = ("env_kwargs", "env_wrappers", *_flags_of_the_task(config))
        facts = CardFacts(
            env=self._config["env"],
            algorithm=self._settings.resolved.algorithm,
            env_steps=checkpoint["env_steps"],
            deterministic=config.evaluation.eval_deterministic,
            needs_code=is_label(config.run.env)
            or any(part != "extra_head" for part in checkpoint.get("custom_parts", ())),
            needs_files=self._settings.family.is_file(config.run.env),
            env_settings={name: self._config[name] for name in told if self._config.get(name)},
            withheld=self._shared.withheld,
            plays_in_sample_factory=sample_factory_can_play(config, checkpoint),
        )
        files["README.md"] = model_card(self._to.repository, facts, episodes, files, self._options).encode()

        lines = [f"  {name} ({len(data) / 1000:,.0f} kB)" for name, data in files.items()]
        hint = " --share NAME publishes such a value too." if self._shared.withheld else ""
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


def push(settings: Settings, options: PushConfig) -> None:
    """Run the `push` command: publish the agent, and its video if it has one, without building an env."""
    folder = settings.folder
    publication = Publication(settings, options)
    video = folder.path / VIDEO_NAME
    label = label_of_agent(publication.checkpoint["model"], settings.config)
    has_video = video.is_file() and folder.contains(video)
    shows_the_agent = has_video and label.encode() in video.read_bytes()
    if has_video and not shows_the_agent:
        log.info("%s is left out, because it was not recorded with these weights and settings.", video)
    publication.upload(video if shows_the_agent else None, [])
    log.info("The card has no score. `sample-forge enjoy --push_to_hub` plays episodes for one.")


def _check_flags_are_the_runs(settings: Settings) -> None:
    """Refuse a typed flag that would score the agent in another env than that of its training."""
    of_the_env = {"env", *flags_of(WrappersConfig, settings.family.options)}
    for name, (_, old, new) in settings.resolved.changes().items():
        # `check_env` compares code and files.
        is_only_named = name == "env" and (is_label(old) or is_label(new) or public_name(old) == public_name(new))
        if name in of_the_env and not is_only_named and WITHHELD not in str(old):
            raise UsageError(
                f"A card's score must be earned in the env of training. Leave out --{name}, or --push_to_hub."
            )


def _shared_part(checkpoint: Checkpoint) -> bytes:
    torch.save({key: checkpoint[key] for key in SHARED_OF_A_CHECKPOINT if key in checkpoint}, data := io.BytesIO())
    return data.getvalue()


def _what_tells_the_env(settings: Settings) -> dict[str, Any]:
    """Return the env's id or class, and a fingerprint of its arguments that only this user can compare."""
    config = settings.config
    identity = saved_identity(settings.saved)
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
