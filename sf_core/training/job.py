"""What the components of one training run are built from."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sf_core.config.sections import Config, ModelConfig
from sf_core.distributed.rendezvous import StoreAddress
from sf_core.envs.registry import Env
from sf_core.envs.spec import EnvSpec
from sf_core.experiment.checkpointer import Checkpointer
from sf_core.experiment.starting_point import StartingPoint
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.cores import RecurrentCore
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU
from sf_core.processes.cloudpickled import CloudpickledEnvFactory, CloudpickleWrapper
from sf_core.sampling.evaluation import PlayerAssignment
from sf_core.sampling.policy_mapping import PolicyMapping
from sf_core.training.callback import TrainingRun
from sf_core.training.layout import Layout


@dataclass(frozen=True)
class UserCode:
    """What a run needs that is not a setting, and so is never stored. An env that is None is the config's."""

    env: Env | None = None
    eval_env: Env | None = None
    custom: CustomParts = CustomParts()  # noqa: RUF009
    callback: Callable[[TrainingRun], object] | None = None


@dataclass(frozen=True)
class ModelFactory:
    spec: EnvSpec
    config: ModelConfig
    custom: CloudpickleWrapper[CustomParts]
    device: torch.device = CPU
    precision: torch.dtype = torch.float32
    fused_rnn: bool = True

    def build(self) -> ActorCritic:
        """A model on the CPU, to be moved to `device` by its user."""
        model = ActorCritic(self.spec, self.config, self.precision, self.custom.value)
        for core in model.modules():
            if isinstance(core, RecurrentCore):
                core.fused = self.fused_rnn
        return model

    @functools.cached_property
    def template(self) -> ActorCritic:
        """The runner's one copy, for its shapes alone."""
        return self.build().to("meta")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "template"}


@dataclass(frozen=True)
class EvaluationSetup:
    make_env: CloudpickledEnvFactory
    spec: EnvSpec
    models: list[ModelFactory | None]  # None plays at random
    assignment: PlayerAssignment | None
    deterministic: bool
    env_device: str


@dataclass(frozen=True)
class PolicyJob:
    learner_model: ModelFactory
    actor_models: list[ModelFactory]  # one for each device that acts
    checkpointer: Checkpointer
    start: StartingPoint


@dataclass(frozen=True)
class Job:
    config: Config
    layout: Layout
    make_env: CloudpickledEnvFactory
    spec: EnvSpec
    mapping: PolicyMapping
    policies: list[PolicyJob]
    evaluation: EvaluationSetup | None
    store_address: StoreAddress
    env_device: str
    too_small_for_gpu: bool  # so --device=auto left one unused
    first_env: int = 0  # the envs of lower ranks come before
    all_envs: int | None = None  # of all ranks, if there are several
