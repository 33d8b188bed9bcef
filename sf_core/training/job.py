"""The description of one training run, from which its workers are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sf_core.compiling.compiler import Compiler
from sf_core.config.sections import Config
from sf_core.envs.demonstrations import Demonstration, Recording
from sf_core.envs.registry import Env
from sf_core.envs.spec import EnvSpec
from sf_core.learning.algorithm import Algorithm, AlgorithmContext
from sf_core.models.custom import CustomParts
from sf_core.models.devices import CPU
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.machine import Rank
from sf_core.sampling.matchmaker import PolicyMapping
from sf_core.sampling.rollout_buffers import are_mixed
from sf_core.storage.checkpoint_format import CheckpointFormat
from sf_core.storage.checkpointer import StartingPoint
from sf_core.storage.folder import RunFolder
from sf_core.training.compilation import NOT_COMPILED, Compilation
from sf_core.training.layout import Layout, count_buffers
from sf_core.training.progress import TrainingRun
from sf_core.workers.messages import EnvCall, ModelFactory

DECORRELATION_ROLLOUTS = 4  # The envs' random starts are spread evenly over this many rollouts.


@dataclass(frozen=True)
class UserCode:
    """What a run needs that is not a setting, and so is never stored. An env that is None is the config's."""

    env: Env | None = None
    eval_env: Env | None = None
    custom: CustomParts = CustomParts()  # noqa: RUF009
    callback: Callable[[TrainingRun], object] | None = None
    demonstrations: Recording | None = None

    @property
    def model_parts(self) -> tuple[object, ...]:
        return tuple(getattr(self.custom, name) for name in self.custom.names)


@dataclass(frozen=True)
class PolicyJob:
    """One policy's models, where its checkpoints go, and where its training starts from."""

    learner_model: ModelFactory
    actor_models: list[ModelFactory]  # There is one for each device that acts.
    folder: RunFolder
    format: CheckpointFormat
    start: StartingPoint


@dataclass(frozen=True)
class Job:
    """A run with everything decided. Where a flag leaves a choice to the run, the result is here, not in `config`.

    Attributes:
        seed: The given seed, or the one that was drawn.
        deterministic: Whether rollouts are learned from in a fixed order.
        cannot_repeat: Why the same command would not give the same agent, or nothing if it would.
        too_small_for_gpu: Whether --device=auto has left a GPU unused.
        env_calls: What the resumed run had set on its envs.
        unsaved_env_calls: The names of such calls whose arguments could not be stored.
        full_restarts: How often every process has been restarted within this command.
        first_env: The index of this rank's first env. The envs of lower ranks come before.
        other_envs: How many envs the other ranks have.
    """

    config: Config
    algorithm: type[Algorithm]
    spec: EnvSpec
    make_env: CloudpickledEnvFactory
    env_device: str
    mapping: PolicyMapping
    policies: list[PolicyJob]
    layout: Layout
    rank: Rank
    seed: int
    deterministic: bool
    cannot_repeat: str
    too_small_for_gpu: bool
    run_id: str
    has_callback: bool
    demonstrations: Sequence[Demonstration]
    env_calls: Sequence[EnvCall] = ()
    unsaved_env_calls: Sequence[str] = ()
    compilation: Compilation = NOT_COMPILED
    full_restarts: int = 0
    first_env: int = 0
    other_envs: int = 0

    @property
    def frames_per_step(self) -> int:
        """The frames that one step of one agent counts as, in curves and budgets."""
        return self.spec.frameskip if self.config.saving.summaries_use_frameskip else 1

    @property
    def num_agents(self) -> int:
        """The agents, or copies of a vector env, that this rank trains on side by side."""
        return self.layout.num_envs * self.spec.num_agents

    @property
    def all_agents(self) -> int:
        """The same, on all ranks together."""
        return self.num_agents + self.other_envs * self.spec.num_agents

    @property
    def agents_per_group(self) -> int:
        return self.layout.envs_per_group * self.spec.num_agents

    @property
    def trajectories_per_batch(self) -> int:
        return self.algorithm.trajectories_per_batch(self.config, self.num_agents)

    @property
    def steps_per_batch(self) -> int:
        return self.trajectories_per_batch * self.config.batch.rollout

    @property
    def buffers_per_group(self) -> int:
        """The rollout buffers of each group of envs. It raises UsageError if a synchronous batch does not fit them."""
        return count_buffers(
            self.config,
            trajectories=self.trajectories_per_batch,
            num_agents=self.num_agents,
            agents_per_group=self.agents_per_group,
            mixed=are_mixed(self.mapping.policies, bool(self.spec.agents)),
            on_device=self.is_on_device,
        )

    @property
    def is_on_device(self) -> bool:
        """Whether a simulator runs in the learner's process, and its data stays on the learner's device."""
        return self.layout.simulator_device is not None

    @property
    def is_async(self) -> bool:
        return self.config.layout.async_rl and not self.is_on_device

    def results(self) -> dict[str, Any]:
        """Return what the run has made of the flags that leave a choice to it, for its config.json."""
        return {
            "seed": self.seed,
            "deterministic": self.deterministic,
            "device": "cpu" if self.policies[0].learner_model.device.type == "cpu" else "gpu",
            "num_policies": self.mapping.policies,
            **self.layout.as_flags(),
        }

    def algorithm_context(self, policy: int, seed: int, compiler: Compiler) -> AlgorithmContext:
        """Return what a policy's algorithm is built from, besides its model and the config."""
        return AlgorithmContext(
            device=self.policies[policy].learner_model.device,
            seed=seed,
            policy=policy,
            frames_per_step=self.frames_per_step,
            steps_per_batch=self.steps_per_batch,
            demonstrations=self.demonstrations,
            compiler=compiler,
            batch_device=torch.device(self.layout.simulator_device or CPU),
        )

    def warm_up_steps(self) -> list[int]:
        """Return the random steps that each env takes before training, so that episodes do not move in step."""
        envs = self.layout.num_envs
        if not self.config.layout.decorrelate_envs_on_one_worker:
            return [0] * envs
        return [index * DECORRELATION_ROLLOUTS * self.config.batch.rollout // envs for index in range(envs)]

    def folder_of(self, policy: int) -> RunFolder:
        """Return a policy's folder as it is now, since another run may have taken its name."""
        return self.policies[policy].folder.home_of(self.run_id)
