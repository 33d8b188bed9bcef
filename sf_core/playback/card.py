"""The model card, and the learning curve that it shows."""

import io
import re
import shlex
from collections.abc import Collection, Sequence
from statistics import fmean, pstdev

from huggingface_hub import EvalResult, ModelCardData
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sf_core.config.algorithms import PPO, SAC
from sf_core.config.playback import PushConfig
from sf_core.envs.episodes import Episode
from sf_core.envs.registry import is_label
from sf_core.experiment.summaries import Point
from sf_core.playback.hub import plain_name

VIDEO_NAME = "replay.mp4"  # the name that the Hub shows as a preview
CURVE_NAME = "learning_curve.png"
ALGORITHM_TITLES = {PPO: "asynchronous PPO", SAC: "SAC"}
OWN_CODE = """
The env or the model is its author's own code, which is not stored here. In place of `sample-forge`, run a script that
passes that code to `sf_core.main`.
"""


def model_card(
    repository: str,
    env: str,
    env_steps: int,
    episodes: Sequence[Episode],
    files: Collection[str],  # the others in the repository
    wanted: PushConfig,
    needs_code: bool = False,
    algo: str = PPO,
) -> str:
    """Compose the repository's README.md: the Hub's metadata, the scores, and the commands that use the agent."""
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
    title = " ".join(env.replace("`", "'").split())
    caveat = OWN_CODE if needs_code and not wanted.enjoy_script else ""
    trained = (
        f"Trained with {ALGORITHM_TITLES[algo]} for {env_steps:,} frames" if env_steps else "Cloned from demonstrations"
    )
    return f"""---
{metadata.to_yaml()}
---

# An agent for `{title}`

{trained}, and published with sample-forge.{video}

{_scores(episodes) if episodes else ""}{curve}## Use it

sample-forge is not on a package index. Get its source, and install it by running `pip install '.[mujoco,atari]'` in
that folder. Then download the agent, and watch it or train it further:

```sh
{shlex.join(["sample-forge", "pull", repository])}
{enjoy} {run}
{train} {run} --train_for_env_steps={2 * env_steps or 1_000_000}
```
{caveat}"""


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
