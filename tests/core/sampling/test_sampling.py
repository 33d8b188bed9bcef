import itertools
import signal
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toy_envs import Counter

from sf_core.compiling.compiler import EAGER, CudaGraphs
from sf_core.config.sections import ModelConfig
from sf_core.envs.batch import EnvBatch
from sf_core.envs.family import EnvContext
from sf_core.envs.spec import EnvSpec
from sf_core.learning.batcher import Batcher
from sf_core.learning.weights import SharedWeights
from sf_core.models.actor_critic import ActorCritic
from sf_core.processes.spawning import start_process
from sf_core.sampling.actor import Actor
from sf_core.sampling.rollout import RolloutGroup
from sf_core.sampling.rollout_buffers import RolloutBuffers

SPEC = EnvSpec(Counter.observation_space, Counter.action_space)


def collect(device, random_steps=0, cuda_graphs=False):
    """Two groups of three envs, named by their seeds 0 to 5, fill two slots of four steps each."""
    model = ActorCritic(SPEC, ModelConfig(use_rnn=True, rnn_size=2))
    buffers = RolloutBuffers(SPEC, state_size=4, rollout=4, width=3, groups=2, per_group=2)
    actor = Actor(
        model, buffers, device, compiler=CudaGraphs("cuda_graphs") if cuda_graphs and device.type == "cuda" else EAGER
    )
    actor.version = 7
    groups, episodes = [RolloutGroup(EnvBatch(SPEC, 3), buffers) for _ in range(2)], []
    for seed in range(6):
        groups[seed // 3].envs.add(Counter, EnvContext(seed=seed), random_steps)
    for buffer in range(4):
        groups[buffers.group_of(buffer)].give_back(buffer)
    while all([group.begin() for group in groups]):  # noqa: C419
        while groups[0].position:
            actor.act([group.position for group in groups])
            episodes += [episode for *_, episode in groups[0].step() + groups[1].step()]
    return buffers, model, episodes


def test_slots_record_what_happened(device):
    buffers, _, episodes = collect(device)
    first, second = buffers[2], buffers[3]  # envs 3, 4 and 5
    assert first.obs["obs"][:, 0].tolist() == [[3, 0], [3, 1], [3, 2], [3, 0], [3, 1]]
    assert second.obs["obs"][:, 0, 1].tolist() == [1, 2, 0, 1, 2]
    assert first.episode_starts[:, 0].tolist() == [1, 0, 0, 1, 0]
    assert (first.truncated[2].tolist(), first.terminated[2].tolist()) == ([1, 0, 1], [0, 1, 0])
    assert buffers.final_obs(2)["obs"][2, 2].tolist() == [5, 3]
    assert (first.rewards == first.actions[..., 0] - 1).all()
    assert (second.states[0] == first.states[-1]).all() and first.states[-1].any()
    assert (first.policy_versions == 7).all() and first.valid.all()
    assert [episode["len"] for episode in episodes] == [3] * 12
    assert episodes[0]["reward"] == buffers[0].rewards[:3, 0].sum()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_replaying_a_slot_gives_what_the_actor_recorded(device, cuda_graphs):
    buffers, model, _ = collect(device, cuda_graphs=cuda_graphs)
    rows = {name: torch.from_numpy(array).to(device) for name, array in buffers[3].flat().items()}
    replayed = model({"obs": rows["obs/obs"][:-1]}, rows["states"][0], rows["episode_starts"][:-1])
    assert_close(replayed.actions.parameters, rows["action_parameters"])
    assert_close(replayed.values, rows["values"])


def test_an_episode_that_began_at_random_is_not_scored():
    buffers, _, episodes = collect(torch.device("cpu"), random_steps=4)
    assert buffers[0].obs["obs"][0, :, 1].tolist() == [1, 1, 1]
    assert [episode["len"] for episode in episodes] == [3] * 12  # three end in each env; the first is left out


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 12])
@pytest.mark.parametrize("overlap", [False, True])
def test_batches_hold_every_trajectory_once_with_its_final_observations(device, size, overlap):
    buffers, _, _ = collect(torch.device("cpu"))
    batcher, names, freed = Batcher(buffers, size, device, overlap), [], []
    for buffer in (2, 0, 3, 1):
        batcher.add(buffer)
    while batcher.ready:
        batch, released = batcher.take()
        batch.trajectories.valid[0] = False  # as the learner marks stale samples
        batch = batch.to(device)
        rows = batch.trajectories
        assert rows.valid.all(1).tolist() == [False, True, True, True]
        names += rows.obs["obs"][0, :, 0].tolist()
        freed += released
        assert len(freed) == len(names) // 3
        assert rows.truncated[batch.final_steps, batch.final_columns].sum() == rows.truncated.sum()
        assert batch.final_obs["obs"].tolist() == [[rows.obs["obs"][0, c, 0], 3] for c in batch.final_columns]
        batcher.prepare_next()
    assert (names, freed) == ([3, 4, 5, 0, 1, 2] * 2, [2, 0, 3, 1])


def wide_model():
    return nn.Linear(1000, 200).requires_grad_(False)


def publish_for_ever(link, weights):
    torch.set_num_threads(1)
    model = wide_model()
    for version in itertools.count(1):
        for parameter in model.parameters():
            parameter.fill_(version)
        weights.publish(model, version)
        if version % 50 == 0:  # or a slow reader might never finish a read
            time.sleep(0.005)


def test_weights_are_never_read_half_written(device):
    model = wide_model().to(device)
    weights, version, seen = SharedWeights(model), -1, set()
    assert weights.refresh(model, version) == -1
    writer = start_process("writer", publish_for_ever, weights)
    try:
        while len(seen) < 100:
            assert writer.poll() is None
            version = weights.refresh(model, version)
            if version > 0:
                seen.add(version)
                assert model.weight.min() == model.weight.max() == model.bias[-1] == version
    finally:
        writer.send_signal(signal.SIGKILL)
        writer.close()
