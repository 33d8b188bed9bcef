"""What is timed. A case takes a size, gets ready, and returns our call and its baseline.

Every case runs in a process of its own. They share one folder, so an agent that one has trained serves the others.
"""

import contextlib
import functools
import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch import nn

import benchmarks.features.envs  # noqa: F401  (it registers Sensors-v0)
import sf_core
from benchmarks.peers.contenders import python_of
from benchmarks.peers.workloads import BASELINES
from benchmarks.reporting import ROOT, script_result
from sf_core.storage.summaries import scalar_event, serialized
from sf_envs import doom

POLE = "CartPole-v1"
DOOM = "doom_basic"
CALLS = 200


class Seconds(float):
    """What a call returns if only a part of it counts."""


Call = Callable[[], object]
Pair = tuple[Call, Call]


class Case(NamedTuple):
    work: str  # The two sizes take the place of its braces.
    sizes: tuple[int, int]
    baseline: str
    prepare: Callable[[int], Pair]
    is_long: bool  # If so, the large size is called only once.


CASES: dict[str, Case] = {}


def case(work: str, small: int, baseline: str, large: int = 0, is_long: bool = False):
    def register(prepare: Callable[[int], Pair]) -> Callable[[int], Pair]:
        CASES[prepare.__name__] = Case(work, (small, large or 10 * small), baseline, prepare, is_long)
        return prepare

    return register


def new_name() -> str:
    return uuid.uuid4().hex


def train(env: str, steps: int, **flags: object) -> sf_core.TrainResult:
    return sf_core.train(env, **{"train_for_env_steps": steps, "experiment": new_name(), "quiet": True} | flags)


def learning_time(env: str, steps: int, **flags: object) -> Seconds:
    """The time from the first rollout to the last update, without the start and the score."""
    return Seconds(steps / train(env, steps, score_episodes=0, **flags).fps)


def agent(name: str, env: str = POLE, steps: int = 1, **flags: object) -> Path:
    if not (folder := Path("train_dir", name)).exists():
        train(env, steps, experiment=name, seed=1, **flags)
    return folder


def balancing() -> Path:
    return agent("balancing", POLE, 100_000)


def sensing(keys: int) -> Path:
    return agent(f"sensors_{keys}", "Sensors-v0", env_kwargs={"keys": keys})


def shooting() -> Path:
    return agent("shooting", DOOM, preset="fast", num_envs_per_worker=2)


def of_width(width: int) -> Path:
    return agent(f"width_{width}", encoder_mlp_layers=(width, width))


def peer(call: str, size: int) -> Call:
    return lambda: Seconds(script_result(python_of(BASELINES), "baselines_calls.py", call, size)["seconds"])


def each(call: Call) -> Call:
    """Time one of many calls."""

    def timed() -> Seconds:
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return Seconds((time.perf_counter() - began) / CALLS)

    return timed


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert sf_core.main(list(map(str, arguments))) == 0


def play_at_random(env: gym.Env, steps: int) -> Seconds:
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(steps)]
    began = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return Seconds(time.perf_counter() - began)


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))


@case("`train` again in one process, for {} steps", 2048, BASELINES)
def train_again(steps: int) -> Pair:
    return lambda: train(POLE, steps), peer("train", steps)


@case("Training on a Dict of {} keys", 20, "One Box, plus what the env's Dict costs")
def train_on_keys(keys: int) -> Pair:
    steps = 100_000

    def on_a_box() -> Seconds:
        as_dict, as_box = (play_at_random(gym.make("Sensors-v0", keys=keys, as_box=each), steps) for each in (0, 1))
        training = learning_time("Sensors-v0", steps, env_kwargs={"keys": keys, "as_box": True})
        return Seconds(training + (as_dict - as_box) / len(os.sched_getaffinity(0)))

    return lambda: learning_time("Sensors-v0", steps, env_kwargs={"keys": keys}), on_a_box


@case("Training for {} steps with the intrinsic reward", 40_000, "Without it")
def intrinsic_reward(steps: int) -> Pair:
    on, off = (functools.partial(learning_time, POLE, steps, intrinsic_reward=mode) for mode in ("on", "off"))
    return on, off


@case("Connect Four in self-play, for {} steps", 8192, "The bare env, in one process")
def self_play(steps: int) -> Pair:
    from pettingzoo.classic.connect_four import connect_four

    def bare() -> None:
        env = connect_four.env()
        env.reset(seed=0)
        for preferences in np.random.default_rng(0).random((steps, 7)):
            obs, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.reset()
                obs = env.last()[0]
            env.step((preferences + obs["action_mask"]).argmax())

    return lambda: learning_time("pettingzoo_connect_four", steps, self_play=True), bare


@case("Training with attention over {} steps", 16, "With a GRU of the same size")
def attention(window: int) -> Pair:
    with_memory = functools.partial(learning_time, POLE, 20_000, use_rnn=True, rnn_size=64)
    return lambda: with_memory(rnn_type="attention", attention_window=window), lambda: with_memory(rnn_type="gru")


@case("Training {} policies", 1, "One policy, for as many steps as all")
def policies(count: int) -> Pair:
    return lambda: train(POLE, 30_000, num_policies=count), lambda: train(POLE, 30_000 * count)


@case("Training on {} ranks, from the shell", 1, "One rank, for as many steps as all", is_long=True)
def ranks(count: int) -> Pair:
    def launch(*launcher: str) -> None:
        flags = [f"--env={POLE}", f"--experiment={new_name()}", f"--train_for_env_steps={4096 * count}", "--quiet"]
        on_loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *launcher, "-m", "sf_core", "train", *flags]
        subprocess.run(command, check=True, capture_output=True, env=on_loopback)

    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"
    return lambda: launch(*torchrun), launch


@case("`sweep` of {} runs of 20,000 steps", 1, "The same runs in one process", is_long=True)
def sweep(runs: int) -> Pair:
    flags = f"--env={POLE}", "--train_for_env_steps=20000", f"--num_seeds={runs}", "--max_parallel=1"
    return (
        lambda: command("sweep", *flags, f"--experiment={new_name()}"),
        lambda: [train(POLE, 20_000, serial_mode=True) for _ in range(runs)],
    )


@case("`search` with {} trials of 20,000 steps, and a finalist", 1, "The same runs in one process", is_long=True)
def search(trials: int) -> Pair:
    """Some trials are pruned, so the baseline trains for as many steps as each one did."""
    flags = {"search_space": {"gamma": (0.99, 0.991)}, "finalists": 1, "num_seeds": 1, "max_parallel": 1, "quiet": True}
    alone = {"serial_mode": True, "eval_every_env_steps": 20_000, "eval_episodes": 20}
    last_points = {}

    def ours() -> None:
        result = sf_core.search(POLE, trials=trials, train_for_env_steps=20_000, experiment=new_name(), **flags)
        last_points.clear()
        last_points.update((row["run"], row) for row in sf_core.load_curves(result.config.parent, tags="train/loss"))

    return ours, lambda: [train(POLE, row["env_steps"], **alone) for row in last_points.values()]


@case("`clone` of {} steps", 5000, "A plain PyTorch loop")
def clone(steps: int) -> Pair:
    batches = list(sf_core.collect(balancing(), steps=steps, seed=0))

    def plain_loop() -> None:
        obs = torch.from_numpy(np.concatenate([batch.obs for batch in batches])).flatten(0, 1)
        obs = (obs - obs.mean(0)) / obs.std(0)
        actions = torch.from_numpy(np.concatenate([batch.actions for batch in batches])).flatten()
        optimizer = torch.optim.Adam((model := mlp(64)).parameters(), 3e-3)
        for _ in range(30):
            for indices in torch.randperm(len(obs)).split(256):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(obs[indices]), actions[indices]).backward()
                optimizer.step()

    torch.set_num_threads(1)  # The plain loop is quicker so.
    return lambda: sf_core.clone(POLE, batches, experiment=new_name(), batch_size=256, quiet=True), plain_loop


@case("`load_policy`, with layers of {}", 64, "`torch.load` of its checkpoint")
def load_policy(width: int) -> Pair:
    (checkpoint,) = (folder := of_width(width)).glob("checkpoint_p0/checkpoint_*")
    return lambda: sf_core.load_policy(folder), lambda: torch.load(checkpoint, weights_only=True)


def observations(rows: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, 4), np.float32).squeeze()


@case("`policy.act` on {} observations", 1, BASELINES)
def act(rows: int) -> Pair:
    return each(functools.partial(sf_core.load_policy(balancing()).act, observations(rows))), peer("act_on_batch", rows)


@case("`policy.act` on {} observations", 410, BASELINES, large=4096)
def act_on_many(rows: int) -> Pair:
    return act(rows)


@case("`policy.act` on a Dict of {} keys", 5, BASELINES)
def act_on_keys(keys: int) -> Pair:
    obs, _ = gym.make("Sensors-v0", keys=keys).reset(seed=0)
    return each(functools.partial(sf_core.load_policy(sensing(keys)).act, obs)), peer("act_on_keys", keys)


@case("`value`, `features` and `action_probabilities` on {} observations", 100, "Three calls of `act`")
def other_methods(rows: int) -> Pair:
    policy = sf_core.load_policy(balancing())
    obs = observations(rows)
    methods = policy.value, policy.features, policy.action_probabilities
    return each(lambda: [method(obs) for method in methods]), each(lambda: [policy.act(obs) for _ in methods])


@case("`evaluate` on {} episodes of CartPole", 4, BASELINES, large=100)
def evaluate(episodes: int) -> Pair:
    folder = balancing()

    def ours() -> None:
        assert sf_core.evaluate(folder, episodes, deterministic=True).mean > 475

    return ours, peer("evaluate_pole", episodes)


@case("`evaluate` on {} episodes of a user's env", 10, BASELINES)
def evaluate_own_env(episodes: int) -> Pair:
    folder = sensing(5)
    return lambda: sf_core.evaluate(folder, episodes, env="Sensors-v0"), peer("evaluate_sensors", episodes)


@case("`evaluate` on {} episodes of Doom", 8, "The bare env, in one process")
def evaluate_images(episodes: int) -> Pair:
    folder = shooting()
    frames = []

    def ours() -> None:
        frames[:] = [episode["len"] for episode in sf_core.evaluate(folder, episodes, seed=0).episodes]

    def bare() -> None:
        with doom.FAMILY.make(DOOM, doom.FAMILY.options(), None) as env:
            play_at_random(env, int(sum(frames)) // 4)

    return ours, bare


@case("`eval` of {} episodes, from the shell", 10, "Importing PyTorch")
def eval_from_the_shell(episodes: int) -> Pair:
    ours = "-m", "sf_core", "eval", str(balancing()), f"--max_num_episodes={episodes}"
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    return lambda: run([sys.executable, *ours]), lambda: run([sys.executable, "-c", "import torch"])


@case("`record_video`, as `enjoy`, of {} frames", 100, "Stepping and drawing them")
def record_video(frames: int) -> Pair:
    folder = balancing()

    def draw() -> None:
        play_at_random(gym.wrappers.RenderCollection(gym.make(POLE, render_mode="rgb_array")), frames)

    return lambda: sf_core.record_video(folder, 100, max_num_frames=frames), draw


@case("`collect` of 20,480 steps on a Dict of {} keys", 5, BASELINES)
def collect(keys: int) -> Pair:
    folder = sensing(keys)
    return lambda: list(sf_core.collect(folder, env="Sensors-v0", steps=20_480)), peer("collect", keys)


@case("`collect` of {} steps of Doom into a data set", 1000, "Playing them, and pickling each batch to a file")
def collect_to_a_file(steps: int) -> Pair:
    folder = shooting()

    def pickled() -> None:
        with Path("batches").open("wb") as file:
            for batch in sf_core.collect(folder, steps=steps):
                pickle.dump(batch.obs, file)

    def ours() -> None:
        shutil.rmtree("played-v0", ignore_errors=True)
        command("collect", folder, f"--steps={steps}", "--save_to=played-v0")

    return ours, pickled


def with_curves(values: int) -> tuple[Path, Call]:
    """Make a run whose curves have this many values, and return it with a bare parse of its records."""
    shutil.copytree(balancing(), folder := Path(f"curves_{values}"))
    shutil.rmtree(summaries := folder / ".summary" / "0")
    summaries.mkdir()
    tags = ["reward/reward", *(f"train/statistic_{index}" for index in range(33))]
    rows = np.random.default_rng(0).random((values // len(tags), len(tags)))
    events = (scalar_event(zip(tags, row, strict=True), 2048 * step, step) for step, row in enumerate(rows))
    (file := summaries / "events.out.tfevents.0").write_bytes(serialized(events))

    def parse() -> list[tuple[str, int, float]]:
        data = io.BytesIO(file.read_bytes())
        lengths = (struct.unpack("<QI", header)[0] for header in iter(lambda: data.read(12), b""))
        events = (Event.FromString(data.read(length + 4)[:-4]) for length in lengths)
        return [(each.tag, event.step, each.simple_value) for event in events for each in event.summary.value]

    return folder, parse


@case("`load_curves` on {} values", 17_000, "Parsing the records")
def load_curves(values: int) -> Pair:
    folder, parse = with_curves(values)
    return lambda: sf_core.load_curves(folder), parse


@case("`report` on {} values", 17_000, "Parsing the records")
def report(values: int) -> Pair:
    folder, parse = with_curves(values + 1)
    return lambda: command("report", folder), parse


@case("`export`, with layers of {}", 64, "`torch.onnx.export` of a bare MLP")
def export(width: int) -> Pair:
    folder = of_width(width)
    batch = ({0: torch.export.Dim("batch")},)
    bare = mlp(width).eval(), (torch.zeros(2, 4),), "bare.onnx"
    return lambda: command("export", folder), lambda: torch.onnx.export(*bare, dynamic_shapes=batch, verbose=False)


@functools.cache
def hub_client():
    """Start the tests' stand-in for the Hub on loopback, and point the real client at it."""
    sys.path.append(str(ROOT / "tests"))
    from stand_in_hub import StandInHub

    server = StandInHub().__enter__()
    os.environ.update(HF_ENDPOINT=server.url, HF_TOKEN="hf_writer", HF_HOME=str(Path("hub").absolute()))
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    from huggingface_hub import HfApi, constants

    assert server.url == constants.ENDPOINT
    return HfApi()


@case("`push` and `pull`, with layers of {}", 64, "The Hub's client, on the run's folder")
def push_and_pull(width: int) -> Pair:
    client = hub_client()
    folder = of_width(width)

    def ours() -> None:
        command("push", folder, f"--hf_repository={(name := f'tester/{new_name()}')}")
        command("pull", name)

    def bare() -> None:
        client.create_repo(name := f"tester/{new_name()}")
        client.upload_folder(repo_id=name, folder_path=folder)
        client.snapshot_download(name, local_dir=name)

    return ours, bare
