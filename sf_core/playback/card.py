"""The model card, and the learning curve that it shows."""

import io
import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import Any

from gymnasium import spaces
from huggingface_hub import EvalResult, ModelCardData
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sf_core.config.algorithms import PPO, SAC
from sf_core.config.playback import PushConfig
from sf_core.config.sections import Config
from sf_core.envs.episodes import Episode
from sf_core.envs.leaves import leaves
from sf_core.envs.registry import is_label
from sf_core.envs.spec import EnvSpec
from sf_core.experiment.checkpoint_format import Checkpoint
from sf_core.experiment.summaries import Point
from sf_core.playback.hub import plain_name

VIDEO_NAME = "replay.mp4"  # the name that the Hub shows as a preview
CURVE_NAME = "learning_curve.png"
ALGORITHM_TITLES = {PPO: "asynchronous PPO", SAC: "SAC"}
OWN_CODE = """
The env or the model is its author's own code, which is not stored here. In place of `sample-forge`, run a script that
passes that code to `sf_core.main`.
"""


NOT_IN_SAMPLE_FACTORY = """
Sample Factory cannot play this agent, whatever the Hub's own snippet says.
"""


@dataclass(frozen=True)
class CardFacts:
    """What a card says of an agent, besides its scores."""

    env: str
    algo: str = PPO
    env_steps: int = 0
    deterministic: bool = False
    needs_code: bool = False
    env_settings: Mapping[str, Any] = field(default_factory=dict)  # as they are published
    withheld: Sequence[str] = ()
    plays_in_sample_factory: bool = True


def sample_factory_can_play(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether an agent has none of the features that Sample Factory lacks. docs/migration.md lists them."""
    model, spec = config.model, EnvSpec.from_plain(checkpoint["spaces"]) if "spaces" in checkpoint else None
    ours_alone = [
        config.algorithm.algo != PPO,
        checkpoint.get("custom_parts") or is_label(config.run.env) or ":" in config.run.env,
        model.encoder_conv_architecture == "convnet_tiny" or model.rnn_skip or config.flat().get("smooth_resize"),
        model.use_rnn and model.rnn_type == "attention",
        model.obs_keys or model.critic_obs_keys or model.grid_keys,
        config.wrappers.env_wrappers or config.flat().get("env_kwargs"),
    ]
    if spec is not None:
        boxes = (leaf for _, leaf in leaves(spec.action_space) if isinstance(leaf, spaces.Box))
        ours_alone += [
            model.rescale_actions and any((box.low != -1).any() or (box.high != 1).any() for box in boxes),
            spec.masks or not all(isinstance(field.space, spaces.Box) for field in spec.observations.fields),
        ]
    return not any(ours_alone)


def model_card(
    repository: str,
    facts: CardFacts,
    episodes: Sequence[Episode],
    files: Collection[str],  # the others in the repository
    wanted: PushConfig,
) -> str:
    """Compose the repository's README.md: the Hub's metadata, the scores, and the commands that use the agent."""
    env, algo, env_steps = facts.env, facts.algo, facts.env_steps
    tags = ["deep-reinforcement-learning", "reinforcement-learning", "sample-factory", "sample-forge"]
    tags += [] if is_label(env) else [_dataset(env)]
    results = [_leaderboard_entry(env, episodes)] if episodes else None
    metadata = ModelCardData(library_name="sample-factory", tags=tags, model_name=algo, eval_results=results)

    named = [f"--env={env}"] if env.isprintable() and not is_label(env) else []
    run = shlex.join([f"--experiment={repository.rpartition('/')[2]}", *named])
    enjoy = f"python -m {wanted.enjoy_script}" if wanted.enjoy_script else "sample-forge enjoy"
    train = f"python -m {wanted.train_script}" if wanted.train_script else "sample-forge train"
    video = f" [Watch it play.]({VIDEO_NAME})" if VIDEO_NAME in files else ""
    curve = f"![Mean episode reward against frames]({CURVE_NAME})\n\n" if CURVE_NAME in files else ""
    title = _inline(env)
    caveat = OWN_CODE if facts.needs_code and not wanted.enjoy_script else ""
    caveat += "" if facts.plays_in_sample_factory else NOT_IN_SAMPLE_FACTORY
    acting = "takes the most likely action" if facts.deterministic else "samples its actions"
    arguments = "".join(
        f" Its {name} are `{_inline(json.dumps(value))}`." for name, value in facts.env_settings.items()
    )
    withheld = " Give your own values for those that are withheld." * bool(facts.withheld)
    trained = (
        f"Trained with {ALGORITHM_TITLES[algo]} for {env_steps:,} frames" if env_steps else "Cloned from demonstrations"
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
    return f"{fmean(values):.2f} +/- {pstdev(values):.2f}"
