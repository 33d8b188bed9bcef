"""Updates for test_ranks.py. As a program, it is one of two ranks, and learns from every other trajectory."""

import sys

import torch
from small_learner import make_learner, random_batch
from torch import distributed

from sf_core.distributed.ranks import DistributedRanks
from sf_core.learning.algorithm import NonFiniteUpdate
from sf_core.learning.batcher import Batch
from sf_core.models.devices import CPU
from sf_core.models.ranks import ALONE
from sf_core.sampling.rollout_buffers import Trajectories

# The flags that differ, and the share of rank 1's samples that are valid.
CASES = {
    "all valid": ({}, 1.0),
    "fewer valid": ({}, 0.4),
    "none valid": ({}, 0.0),
    "losses of a mean": (
        {"exploration_loss": "symmetric_kl", "balance_loss_coeff": 2.0, "balance_information": 0.5},
        0.4,
    ),
    "adaptive rate": ({"lr_schedule": "kl_adaptive_minibatch", "learning_rate": 1e-3}, 0.4),
    "V-trace and LAMB": ({"with_vtrace": True, "optimizer": "lamb"}, 0.4),
    "not finite on one rank": ({}, 1.0),
}


def part_of(batch, ranks):
    rows = {name: tensor[:, ranks.index :: ranks.size].clone() for name, tensor in batch.trajectories.flat().items()}
    own = batch.final_columns % ranks.size == ranks.index
    finals = {"obs": batch.final_obs["obs"][own]}, batch.final_steps[own], batch.final_columns[own] // ranks.size
    return Batch(Trajectories.from_flat(rows), *finals)


def learn(case, ranks=ALONE):
    flags, valid_share = CASES[case]
    sizes = {"batch_size": 8 // ranks.size, "num_batches_per_epoch": 3, "num_epochs": 2, "shuffle_minibatches": False}
    learner = make_learner(ranks=ranks, **sizes, **flags)
    history = []
    for seed in (0, 1):
        batch = random_batch(seed)
        batch.trajectories.valid[:, 1::2] = torch.rand(4, 3) < valid_share
        batch.trajectories.policy_versions[:, 1] -= 5
        if case == "not finite on one rank" and seed == 0:
            batch.trajectories.action_parameters[0, 1] = torch.nan
        try:
            history.append(learner.learn(part_of(batch, ranks)).scalars())
        except NonFiniteUpdate:
            history.append({"skipped": 1.0})
    return {"weights": learner.model.state_dict(), "stats": history, "frames": learner.env_steps}


if __name__ == "__main__":
    torch.set_num_threads(1)
    index = int(sys.argv[1])
    peers = DistributedRanks(distributed.FileStore("store", 2), index, 2, CPU, timeout=60)
    results = {case: learn(case, peers) for case in CASES}

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    aligned = [peers.align(layers)]
    for _ in range(1 + index):
        layers(torch.rand(4, 2) + index)
    before = {name: tensor.clone() for name, tensor in layers.state_dict().items()}
    results["align"] = {"differed": [*aligned, peers.align(layers)], "before": before, "after": layers.state_dict()}
    torch.save(results, f"rank{index}.pt")
    peers.close()
