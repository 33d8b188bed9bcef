"""Envs of several agents, and which policy plays each."""

import re

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from running import QUICK, RUN, TRUST, average_reward, checkpoints, curve, run_command, run_program, train_quickly
from toy_games import Listed, Nim, Relay, Secrets, Unlike

import sf_core
from sf_core.config.sections import ModelConfig, PoliciesConfig
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.probe import probe_env
from sf_core.learning.multi_agent_batcher import MultiAgentBatcher
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import CPU
from sf_core.sampling.actor import Actor
from sf_core.sampling.matchmaker import Matchmaker, make_policy_mapping
from sf_core.sampling.rollout import RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers


def batches_of(env, rollout, policies=1, on_fault=None):
    """Two envs are sampled for 90 steps or so. Yields each policy's model and batches, of two trajectories."""
    spec = probe_env(env)
    mapping, envs = make_policy_mapping(PoliciesConfig(num_policies=policies), spec), EnvBatch(spec, 2, on_fault)
    models = [ActorCritic(spec.kinds[0], ModelConfig(use_rnn=True, rnn_size=2)) for _ in range(policies)]
    slots = RolloutBuffers(spec, 4, rollout, envs.width, 1, 1, policies)
    actors = [Actor(model, slots, CPU, policy) for policy, model in enumerate(models)]
    sorters = [MultiAgentBatcher(slots, 2, CPU, False, policy, 0) for policy in range(policies)]
    for seed in range(2):
        envs.add(env, EnvContext(seed=seed))
    group = RolloutGroup(envs, slots, Matchmaker(envs, mapping))
    for _ in range(90 // rollout):
        group.give_back(0)
        group.begin()
        while group.position:
            for player in slots.players_at(*group.position):
                actors[player].version = 0
                actors[player].act([group.position])
            group.step()
        for model, sorter in zip(models, sorters, strict=True):
            sorter.add(0)
            while sorter.ready:
                if batch := sorter.take()[0]:
                    yield model, batch


@pytest.mark.parametrize("rollout", [1, 3, 4, 10])
@pytest.mark.parametrize("policies", [1, 3])
def test_agents_that_come_and_go_are_learned_from_as_if_each_were_alone(rollout, policies):
    seen = set()
    for model, batch in batches_of(Relay, rollout, policies):
        rows = batch.trajectories
        agent, clock = rows.obs["obs"].long().unbind(-1)
        first, last = torch.tensor(Relay.SPANS)[agent].unbind(-1)
        ends = (clock + 1 == last)[:-1]
        assert torch.equal(rows.episode_starts, clock == first) and rows.valid.all()
        assert torch.equal(clock[1:], torch.where(ends, first[1:], clock[:-1] + 1))
        assert torch.equal(rows.rewards, agent[:-1] + 1.0)
        assert torch.equal(rows.truncated, ends & (agent[:-1] == 1))
        assert torch.equal(rows.terminated, ends & (agent[:-1] != 1))
        assert batch.final_obs["obs"].tolist() == [[1, 5]] * int(rows.truncated.sum())
        replayed = model({"obs": rows.obs["obs"][:-1]}, rows.states[0], rows.episode_starts[:-1])
        torch.testing.assert_close(replayed.values, rows.values)
        torch.testing.assert_close(replayed.state, rows.states[-1])
        seen |= set(agent.flatten().tolist())
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize("rollout", [1, 2, 5])
def test_an_idle_agent_keeps_its_memory_and_is_credited_with_what_it_earns_meanwhile(rollout):
    seen = set()
    for model, batch in batches_of(Listed, rollout, policies=2):
        rows = batch.trajectories
        steps = torch.cat([rows.obs["obs"][:-1], rows.rewards[..., None], rows.terminated[..., None]], -1)
        seen |= set(map(tuple, steps.flatten(0, 1).tolist()))
        replayed = model({"obs": rows.obs["obs"][:-1]}, rows.states[0], rows.episode_starts[:-1])
        torch.testing.assert_close(replayed.values, rows.values)
    assert seen == {(0, 0, 1, 0), (0, 1, 1, 0), (0, 2, 1, 0), (0, 3, 1, 1), (1, 0, 2, 0), (1, 2, 2, 1)}


def test_a_game_that_breaks_is_not_learned_from():
    class Breaking(Listed):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return [np.float32([np.nan, 0])] * 2 if self.clock == 2 else observations, *rest

    faults = []
    played = batches_of(Breaking, 6, on_fault=lambda text, _: faults.append(text))
    batches = [batch.trajectories.valid.any() for _, batch in played]
    assert len(faults) == 90 and batches and not any(batches)


def test_scores_and_frames_count_live_agents_alone(capsys):
    mapping = {"a": 0, "b": 1, "c": 2, "late": 3}
    sf_core.train(Relay, **QUICK, train_for_env_steps=256, policy_mapping=mapping)
    assert "Collected {0: 256, 1: 256, 2: 256, 3: 256}" in capsys.readouterr().out
    scores = [(curve("reward/reward", policy=each)[-1], curve("len/len", policy=each)[-1]) for each in range(4)]
    assert scores == [(2, 2), (10, 5), (27, 9), (16, 4)]


def test_turns_are_remembered_and_late_rewards_teach(capsys):
    flags = {"use_rnn": True, "rnn_size": 16, "actor_critic_share_weights": True, "learning_rate": 5e-3}
    train_quickly("toy_games:Secrets", 8000, **flags)
    assert run_command("enjoy", env="toy_games:Secrets", eval_deterministic=True, max_num_episodes=30) == 0
    assert average_reward(capsys.readouterr().out) == 1
    assert probe_env(Secrets).num_agents == 2


def test_unlike_agents_get_a_policy_each_and_are_published_together(hub):
    train_quickly(Unlike, 3000, serial_mode=False, inference="worker", learning_rate=5e-3)
    for index, size in enumerate((3, 5)):
        policy = sf_core.load_policy(RUN, policy_index=index)
        assert [policy.act(shown, deterministic=True)[0] for shown in range(size)] == list(range(size))
    assert run_program("sf_core", "push", "tester/pair")[0] == 0
    status, output = run_program(
        "sf_core", "enjoy", "tester/pair", *TRUST, env="toy_games:Unlike", eval_deterministic=True
    )
    assert status == 0 and "Policy 1: reward 1.000, won 0 of 10 games" in output


def test_self_play_finds_the_winning_strategy_and_resumes_with_its_pool_and_rating(capsys):
    train_quickly("toy_games:Nim", 8192, self_play=True, self_play_pool=5, self_play_period_env_steps=2048)
    policy, mask = sf_core.load_policy(RUN), np.int8([1, 1])
    taken = [policy.act({"stones": n, "action_mask": mask}, deterministic=True)[0] + 1 for n in (2, 4, 5, 7)]
    assert taken == [2, 1, 2, 1]
    pool = checkpoints("pool/*.pth")
    assert [each["env_steps"] for each in pool] == [0, 2048, 4096, 6144, 8192]
    assert pool[0]["rating"] == 1000 and pool[-1]["rating"] > 1050 and curve("self_play/rating")[-1] > 1050

    train_quickly("toy_games:Nim", 10240)
    pool = checkpoints("pool/*.pth")
    assert [each["env_steps"] for each in pool] == [0, 4096, 6144, 8192, 10240] and pool[-1]["rating"] > 1050

    capsys.readouterr()
    match = ["--env=toy_games:Nim", "--eval_deterministic", "--seed=0", "--max_num_episodes=20", "--players", "0"]
    assert sf_core.main(["eval", *match, "random", "--swap_seats=False"]) == 0
    assert "Policy 0: reward 1.000, won 20 of 20 games\nrandom: reward -1.000, won 0" in capsys.readouterr().out
    (twin,) = RUN.glob("checkpoint_p0/pool/*_10240.pth")
    assert sf_core.main(["enjoy", *match, str(twin), "--save_video"]) == 0
    assert len(re.findall("won 10 of 20 games", capsys.readouterr().out)) == 2  # whoever begins
    assert imageio_ffmpeg.count_frames_and_secs(str(RUN / "replay.mp4"))[0] >= 20 * 5


def test_several_policies_repeat_exactly():
    for name, inference in (("one", "inline"), ("two", "worker")):
        layout = {"num_workers": 2, "worker_num_splits": 1, "inference": inference, "serial_mode": False}
        train_quickly(Nim, 1500, experiment=name, num_policies=2, deterministic=True, **layout)
    for policy in (0, 1):
        one, two = (checkpoints(run=RUN.with_name(name), policy=policy)[-1]["model"] for name in ("one", "two"))
        torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_each_policy_is_evaluated_and_a_synchronous_run_ends():
    train_quickly(Listed, 512, num_policies=2, async_rl=False, eval_every_env_steps=512, eval_episodes=2)
    assert curve("eval/reward") == curve("eval/reward", policy=1) == [4]


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (Unlike, {"num_policies": 1}, "small and large have unlike spaces.*--num_policies=2"),
        (Unlike, {"policy_mapping": "*=0"}, "whose spaces differ"),
        (Unlike, {"with_pbt": True}, "two policies or more that play the same agents"),
        (Unlike, {"eval_every_env_steps": 5}, "run `sample-forge eval`"),
        (Nim, {"policy_mapping": ["third=0"]}, "'third' names no agent. Choose from: first second"),
        (Nim, {"policy_mapping": ["first=0"]}, "leaves out second"),
        (Nim, {"policy_mapping": ["first=0", "second=2"]}, "gives policy 1 no agent"),
        (Nim, {"policy_mapping": ["*=best"]}, "Give a policy's index"),
        (Nim, {"policy_mapping": ["*=[0,1]"], "num_policies": 1}, "Raise --num_policies to 2"),
        (Nim, {"self_play": True, "deterministic": True}, "Leave out --deterministic"),
        ("CartPole-v1", {"with_pbt": True}, "Raise --num_policies"),
        ("CartPole-v1", {"self_play": True}, "two agents or more"),
        ("CartPole-v1", {"policy_mapping": "*=0"}, "needs an env of several agents"),
        ("CartPole-v1", {"num_policies": 3, "num_envs_per_worker": 2}, "3 policies need an env each"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(env, flags, message):
    with pytest.raises(sf_core.UsageError, match=message):
        train_quickly(env, 100, **flags)
    assert not RUN.exists()


@pytest.mark.parametrize("name", ["connect_four", "simple_speaker_listener"])
def test_pettingzoo_trains_and_is_recorded_by_name(name):
    train_quickly(f"pettingzoo_{name}", 1, num_envs_per_worker=2, batch_size=16)
    assert run_command("enjoy", save_video=True, max_num_episodes=1, video_frames=3) == 0
    assert imageio_ffmpeg.count_frames_and_secs(str(RUN / "replay.mp4"))[0] == 3
