"""Batched envs that give tensors: their conventions, and sampling that stays on their device."""

import dataclasses
import re

import numpy as np
import pytest
import torch
import toy_simulators
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from running import RUN, SMALL_SAC, average_reward, checkpoints, curve, run_command, spec_like, train_quickly
from toy_simulators import COPIES, LIMIT, Fragile, Genesis, IsaacLab, ManiSkill, Mjlab, Playground

import sf_core
from sf_core.config.sections import ModelConfig
from sf_core.envs.arrays import to_numpy
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.errors import SimulatorLost
from sf_core.sampling.rollout import RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers
from sf_core.settings.loading import load_settings

FLAGS = {"gamma": 0.5, "learning_rate": 1e-2, "num_epochs": 4, "compile": "off"}


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    toy_simulators.built.clear()


@pytest.mark.parametrize("simulator", [IsaacLab, Mjlab, ManiSkill, Playground, Genesis])
def test_each_convention_reaches_the_optimum_and_is_built_once_for_each_command(simulator, device_flag, capsys):
    result = train_quickly(simulator, 8000, device=device_flag, **FLAGS)
    assert "Every tensor stays on its device" in capsys.readouterr().out
    assert result.mean_reward > 0.95 * LIMIT and set(curve("len/len_min")) == set(curve("len/len_max")) == {LIMIT}
    assert toy_simulators.built.pop().is_closed and torch.empty(0).type() == "torch.FloatTensor"
    if simulator is ManiSkill:
        assert result.success_rate == 1 > curve("policy_stats/avg_is_success")[0]
    else:
        errors = curve("env/Metrics/error")
        assert errors[0] > 0.6 and errors[-1] < 0.3  # The policy still explores.
    assert sf_core.main(["enjoy", "--max_num_episodes=40"], env=simulator) == 0
    assert average_reward(capsys.readouterr().out) > 0.95 * LIMIT and len(toy_simulators.built) == 1


def test_a_simulator_is_evaluated_resumed_recorded_and_exported(device_flag, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    flags = FLAGS | {"serial_mode": False, "device": device_flag, "eval_every_env_steps": 4000}
    train_quickly("toy_simulators:Mjlab", 4000, **flags)
    train_quickly("toy_simulators:Mjlab", 8000, **flags)
    assert curve("eval/reward")[-1] > 0.95 * LIMIT and set(curve("env/Curriculum/level")) == {3}
    assert set(curve("train/version_diff_max")) == {0} and checkpoints()[-1]["env_steps"] == 8192
    started = re.findall(r"Started the (.+) as process", (RUN / "sf_log.txt").read_text())
    assert set(started) == {"learner", "evaluator 0"}

    named = {"env": "toy_simulators:Mjlab"}
    assert run_command("eval", **named, max_num_episodes=3 * COPIES, device=device_flag) == 0
    assert average_reward(capsys.readouterr().out) > 0.95 * LIMIT
    assert run_command("enjoy", **named, save_video=True) == 2 and "set that mode" in capsys.readouterr().err
    toy_simulators.built.clear()
    assert run_command("export", **named) == 0
    session = onnxruntime.InferenceSession(next(RUN.glob("*.onnx")))
    assert session.run(None, {"actor": np.float32([[0.5]])})[0].item() == pytest.approx(0.5, abs=0.1)


def test_a_simulator_that_draws_is_recorded():
    train_quickly(lambda: Mjlab(render_mode="rgb_array"), 1, **FLAGS)
    toy_simulators.built.clear()
    assert sf_core.main(["enjoy", "--save_video"], env=lambda: Mjlab(render_mode="rgb_array")) == 0
    assert (RUN / "replay.mp4").stat().st_size


def test_sac_learns_and_resumes_with_its_buffer(device_flag):
    flags = SMALL_SAC | {"serial_mode": True, "gamma": 0.5, "updates_per_step": 0.25}
    for steps in (1024, 2048):
        toy_simulators.built.clear()
        result = sf_core.train(ManiSkill, train_for_env_steps=steps, device=device_flag, compile="off", **flags)
    stored = np.load(RUN / "checkpoint_p0/replay_buffer.npy")
    assert result.mean_reward > 0.9 * LIMIT and len(stored) == 2048
    assert stored["reward"] == pytest.approx(1 - abs(2 * stored["action"] - stored["obs"])[:, 0], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        {"intrinsic_reward": "on"},
        {"use_rnn": True, "rnn_size": 8, "use_last_reward": True, "cuda_graphs": True},
        {"algo": "SAC", "critic_mlp_layers": 8, "updates_per_step": 0.01},
    ],
)
def test_nothing_crosses_to_the_host_within_a_rollout(pretend_gpu, flags):
    counts = []

    class Watched(IsaacLab):
        def __init__(self):
            super().__init__()
            self.single_action_space = spaces.Box(-2, 2, (1,))

        def step(self, actions):
            counts.append((len(pretend_gpu.waits), pretend_gpu.calls["transfer"]))
            return super().step(actions)

    sizes = {"rollout": 8, "batch_size": 8 * COPIES} | ({} if "algo" in flags else {"num_batches_per_epoch": 1})
    sf_core.train(Watched, train_for_env_steps=3 * 8 * COPIES, serial_mode=True, score_episodes=0, **sizes, **flags)
    # The start-up check and the start take a step each. The first rollout uploads constants, and captures a graph.
    _, second, third = np.array(counts[2:26]).reshape(3, 8, 2)
    assert (second == second[0]).all() and (third == third[0]).all() and (third[0] > second[0]).all()


class Scripted:
    """Three copies that count their steps, and end at random. It gives NaN where `broken` has (step, copy, what)."""

    num_envs = 3
    single_observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)), view=spaces.Box(0, 255, (2, 6, 6), np.uint8))
    single_action_space = spaces.Dict(push=spaces.Box(2, 4, (1,)), kind=spaces.MultiDiscrete([2, 3], start=[5, 7]))

    def __init__(self, device, mode=AutoresetMode.SAME_STEP, broken=(), ends=0.15):
        self.convert = (lambda array: torch.tensor(array, device=device)) if device else np.array
        self.metadata, self.broken, self.ends = {"autoreset_mode": mode}, broken, ends

    def observe(self, where):
        counts = self.counts[:, None].astype("f")
        counts[[copy for step, copy, what in self.broken if (step, what) == (self.steps, where)]] = np.nan
        views = (np.arange(72).reshape(2, 6, 6) + self.counts[:, None, None, None]).astype("u1")
        return {"count": self.convert(counts), "view": self.convert(views)}

    def reset(self, seed=None, options=None):
        if options:
            self.counts[options["reset_mask"]] = 0
        else:
            self.counts, self.steps, self.random, self.waiting = np.zeros(3, int), 0, np.random.default_rng(seed), []
        return self.observe("obs"), {}

    def step(self, actions):
        mode, actions = self.metadata["autoreset_mode"], to_numpy(actions)
        self.counts += 1
        self.steps += 1
        self.counts[self.waiting] = 0
        rewards = actions["push"][:, 0] + actions["kind"].sum(1)
        rewards[[copy for step, copy, what in self.broken if (step, what) == (self.steps, "reward")]] = np.inf
        terminated, truncated = self.random.random(3) < self.ends, self.counts == 4
        info = {"final_obs": self.observe("final")} if mode is AutoresetMode.SAME_STEP else {}
        terminated[self.waiting] = False
        self.counts[(terminated | truncated) & bool(info)] = 0
        self.waiting = (terminated | truncated) if mode is AutoresetMode.NEXT_STEP else []
        return self.observe("obs"), *map(self.convert, (rewards, terminated, truncated)), info


def sampled(device, rollouts=1, faults=None, **script):
    """Return the arrays of some rollouts of 8 steps with fixed actions, and their episodes."""
    model = ModelConfig(use_last_action=True, use_last_reward=True)
    spec = probe_env(lambda: Scripted(device), model)
    envs = EnvBatch(spec, 1, lambda text, _: faults.append(text), device=device)
    envs.add(lambda: Scripted(device, **script), EnvContext(seed=3))
    group = RolloutGroup(envs, buffers := RolloutBuffers(spec, 0, 8, 3, 1, rollouts, device=device))
    arrays, episodes, random = [], [], np.random.default_rng(0)
    for buffer in range(rollouts):
        actions = np.stack([spec.actions.sample(random, None, 3) for _ in range(8)])
        buffers[buffer].actions[:] = torch.tensor(actions, device=device) if device else actions
        group.give_back(buffer)
        group.begin()
        episodes += [episode for _ in range(8) for episode in group.step()]
        rows = to_numpy(buffers[buffer].flat())
        finals = to_numpy(buffers.final_obs(buffer))
        arrays.append(rows | {key: each[rows["truncated"]] for key, each in finals.items()})
    return arrays, episodes


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_tensors_on_a_device_give_the_rollouts_that_arrays_do(device, mode):
    broken = [(3, 0, "obs"), (4, 0, "obs"), (12, 1, "reward"), *((step, 2, "final") for step in range(17, 21))]
    on_host, on_device = (sampled(each, 4, mode=mode, broken=broken) for each in (None, str(device)))
    np.testing.assert_equal(on_device[0], on_host[0])
    assert on_device[1] == on_host[1] and len(on_host[1]) > 15


@pytest.mark.parametrize("place", [None, "cpu"])
@pytest.mark.parametrize(
    ("broken", "valid", "ends"),
    [
        ([(2, 1, "obs")], "00011111", [7]),
        ([(6, 1, "reward")], "11110001", [3]),
        ([(4, 1, "final")], "00000111", [7]),
        ([(step, 1, "obs") for step in (2, 3)], "00001111", [7]),
    ],
)
def test_a_copy_that_diverges_loses_its_own_episode_alone(place, broken, valid, ends):
    (rows,), episodes = sampled(place, faults=(faults := []), broken=broken, ends=0)
    assert ["".join(map(str, column)) for column in rows["valid"].T.astype(int)] == ["11111111", valid, "11111111"]
    assert [step for _, step, column, _ in episodes if column == 1] == ends and len(episodes) == 5 and not faults
    assert all(np.isfinite(array).all() for array in rows.values())


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ([(2, copy, "obs") for copy in (0, 1)], "2 of its 3 copies at once"),
        ([(step, 0, "reward") for step in range(3, 20, 4)], "5 consecutive episodes"),
    ],
)
def test_an_env_that_stays_broken_is_rebuilt_and_a_simulator_needs_a_new_process(broken, cause):
    sampled(None, 3, faults=(faults := []), broken=broken, ends=0)
    assert cause in faults[0]
    with pytest.raises(SimulatorLost, match=cause):
        sampled("cpu", 3, broken=broken, ends=0)


def lose_the_context(env):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("fault", [lambda env: 1 / 0, lambda env: env.rewards.fill_(np.nan), lose_the_context])
def test_a_simulator_that_fails_is_built_again_in_a_new_process(fault, capsys):
    result = train_quickly(lambda: Fragile(fault), 8000, serial_mode=False, **FLAGS)
    assert "Full restart 1: training goes on from 1,024 frames. 0 frames were lost" in capsys.readouterr().err
    assert result.mean_reward > 0.95 * LIMIT and curve("perf/restarts")[-1] == 1


@pytest.mark.parametrize(
    ("simulator", "flags", "is_spread"),
    [(Mjlab, {}, True), (ManiSkill, {}, True), (Genesis, {"decorrelate_envs_on_one_worker": False}, False)],
)
def test_first_time_limits_are_spread_and_those_short_episodes_are_not_scored(simulator, flags, is_spread):
    sizes = {"rollout": 1, "batch_size": COPIES, "num_batches_per_epoch": 1, "num_epochs": 1}
    train_quickly(simulator, 1000, **FLAGS | sizes | flags)
    assert (max(curve("train/episode_ends")) < COPIES / 2) == is_spread and set(curve("len/len_min")) == {LIMIT}


def test_an_env_with_no_reset_scores_only_whole_episodes():
    class Unresettable(Genesis):
        def __getattribute__(self, name):
            return super().__getattribute__("missing" if name == "reset" else name)

    train_quickly(Unresettable, 1000, score_episodes=3 * COPIES, decorrelate_envs_on_one_worker=False, **FLAGS)
    assert set(curve("len/len_min")) == set(curve("score/len_min")) == {LIMIT}


@pytest.mark.parametrize(
    ("simulator", "flags", "said"),
    [
        (Mjlab, {"num_workers": 2}, "2 workers x 1 env of 32 copies"),
        (Mjlab, {"inference": "worker"}, "pass through host memory"),
        (lambda: ManiSkill(1), {"num_workers": 2}, "2 workers x 1 env in"),
    ],
)
def test_other_layouts_build_one_simulator_in_each_process(simulator, flags, said, capsys):
    assert train_quickly(simulator, 512, serial_mode=False, **FLAGS, **flags).mean_reward is not None
    assert said in capsys.readouterr().out


def test_the_learner_joins_the_simulator_on_its_gpu_however_small_the_model(pretend_gpu, capsys):
    def on_the_second_gpu():
        with sf_core.envs.family.building(dataclasses.replace(sf_core.env_context(), device="cuda:1")):
            return IsaacLab()

    for device, learner in (("auto", "CUDA 1 (pretend GPU), TF32"), ("cpu", "CPU")):
        toy_simulators.built.clear()
        train_quickly(on_the_second_gpu, 1, device=device, experiment=device)
        said = capsys.readouterr().out
        assert f"Learner: {learner}" in said and ("pass through host memory" in said) == (device == "cpu")


class OldLeggedGym(Playground):
    def step(self, actions):
        observation, *rest = super().step(actions)
        return observation, None, *rest


class Teams(IsaacLab):
    possible_agents = ("left", "right")


@pytest.mark.parametrize(
    ("simulator", "flags", "message"),
    [
        (OldLeggedGym, {}, "must return 4 values"),
        (Teams, {}, "multi_agent_to_single_agent"),
        (Mjlab, {"eval_every_env_steps": 1, "eval_env": "CartPole-v1"}, "Leave out --serial_mode"),
    ],
)
def test_what_does_not_fit_is_refused(simulator, flags, message):
    with pytest.raises(sf_core.UsageError, match=message):
        train_quickly(simulator, 1, **flags)


@pytest.mark.parametrize(
    ("copies", "flags", "sizes"),
    [
        (512, {}, (10, 4, 4096)),
        (4096, {}, (5, 32, 4096)),
        (3000, {}, (5, 24, 4000)),
        (4096, {"num_batches_per_epoch": 4}, (5, 4, 32_768)),
        (4096, {"rollout": 24, "batch_size": 24_576}, (5, 4, 24_576)),
    ],
)
def test_a_batch_is_one_rollout_of_a_wide_simulator_in_small_minibatches(copies, flags, sizes):
    values = load_settings({"env": "CartPole-v1", **flags}).for_env(spec_like(False, copies)).config.flat()
    assert (values["num_epochs"], values["num_batches_per_epoch"], values["batch_size"]) == sizes
