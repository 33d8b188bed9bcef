"""SAC's updates in C."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.native import structs
from sf_core.native.layers import NativeLayers, optimized
from sf_core.native.library import load_functions
from sf_core.native.network import NativeNetwork
from sf_core.native.structs import TILE, array_of, pointer_to, rows_of, working_memory
from sf_core.sac.critics import Critics
from sf_core.sac.sac import POLICY_DELAY, SAC, TARGET_RATE, Minibatches


class NativeCritics(NativeLayers):
    """Both critics as one network, whose last two features are their values."""

    def __init__(self, critics: Critics) -> None:
        super().__init__()
        inputs, heads = self._new_features(critics.in_size), []
        for network in critics.networks:
            features, modules = inputs, list[Any](network.children())
            for module in modules[:-1]:
                if isinstance(module, nn.Linear):
                    features = self._add_layer(module.weight, module.bias, features)
                elif isinstance(module, nn.RMSNorm):
                    features = self._add_layer(None, module.weight, features, activation="normalized_relu")
            heads.append((modules[-1].weight, modules[-1].bias, features))
        for head in heads:
            self._add_layer(*head)
        self.struct = structs.Network(
            layers=array_of(self.layers),
            features=working_memory(self.feature_count, TILE),
            layer_count=len(self.layers),
            feature_count=self.feature_count,
            observed=len(inputs),
        )


class NativeSAC(SAC):
    """`SAC` whose updates are one call into C, which works in place on the models' and the optimisers' tensors."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._update = load_functions().soft_update
        self._learner = structs.SoftLearner(
            actor=NativeNetwork(self.model).trainable(self.optimizer, self.model.policy_parameters),
            critics=NativeCritics(self.critics).trainable(self._critic_optimizer, self.critics.parameters()),
            temperature=optimized(self._temperature_optimizer, {self.log_temperature: 0}, 1),
            target_critics=NativeCritics(self.target_critics).struct,
            target_parameters=array_of(pointer_to(each, each.shape) for each in self.target_critics.parameters()),
            batch_size=self._config.batch_size,
            target_entropy=self._target_entropy,
            target_rate=TARGET_RATE,
        )

    def update(self, minibatches: Minibatches, holds_actor: bool) -> Tensor:
        learner, shape = self._learner, (len(minibatches.rewards), self._config.batch_size)
        learner.obs, learner.next_obs = (
            array_of(self._fields(each)) for each in (minibatches.obs, minibatches.next_obs)
        )
        for name in ("actions", "noise", "next_noise"):
            setattr(learner, name, rows_of(getattr(minibatches, name), (*shape, self.model.spec.actions.columns)))
        learner.rewards, learner.discounts = (
            pointer_to(each, shape) for each in (minibatches.rewards, minibatches.discounts)
        )
        learner.policy_delay = 0 if holds_actor else POLICY_DELAY
        optimizers = self.optimizer, self._critic_optimizer, self._temperature_optimizer
        for trainable, optimizer in zip((learner.actor, learner.critics, learner.temperature), optimizers, strict=True):
            for name in ("adam_beta1", "adam_beta2", "adam_eps", "max_grad_norm"):
                setattr(trainable.settings, name, getattr(optimizer.config, name))
            trainable.settings.learning_rate = optimizer.lr
        statistics = torch.zeros(shape[0], 4)
        self._update(learner, self.train_step, shape[0], pointer_to(statistics, statistics.shape))
        self.train_step += shape[0]
        return statistics

    def _fields(self, obs: np.ndarray) -> Iterator[structs.Rows]:
        for columns in self._columns.values():
            yield rows_of(obs[..., columns], (len(obs), self._config.batch_size, columns.stop - columns.start))
