"""Compiled cloning, against the same epochs run eagerly."""

import copy
import random

import numpy as np
import pytest
import torch
from random_models import CPU, played_buffers, random_model

from sf_core.compiling.compiler import EAGER
from sf_core.compiling.xla import Xla
from sf_core.config.commands import CloneConfig
from sf_core.config.sections import BatchConfig
from sf_core.envs.demonstrations import Demonstration
from sf_core.imitation.clone import Cloning, Steps


@pytest.mark.parametrize(("seed", "core"), [(0, None), (5, "gru")])
def test_compiled_epochs_are_the_eager_ones_though_the_last_minibatch_is_padded(seed, core):
    model = random_model(random.Random(seed), core)
    rows = played_buffers(copy.deepcopy(model), 9, 5, seed)[0]  # Acting freezes its model.
    episodes = [
        Demonstration(
            {key: obs[:length, column] for key, obs in rows.obs.items()},
            rows.actions[:length, column],
            np.zeros(length),
            True,
        )
        for column, length in enumerate([9, 4, 7, 9, 8])
    ]
    steps, config = Steps(episodes), CloneConfig(clone_epochs=2, clone_learning_rate=1e-3)
    batch = BatchConfig(4, recurrence=4 if core else 1, batch_size=8)
    results = []
    for compiler in (EAGER, xla := Xla()):
        cloning = Cloning(copy.deepcopy(model), config, batch, CPU, seed, compiler)
        cloning.prepare(steps)
        losses = [cloning.train_epoch(steps, epoch, lambda: False) for epoch in range(2)]
        results.append((losses, cloning.model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert results[1][0][1] < results[1][0][0] - 1e-3 and len(xla.executables) == 1
