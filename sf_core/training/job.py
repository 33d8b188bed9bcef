"""The description of one training run, from which its workers are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sf_core.config.sections import BatchConfig, Config
from sf_core.envs.demonstrations import Demonstration, Recording
from sf_core.envs.registry import Env
from sf_core.envs.spec import EnvSpec
from sf_core.models.custom import CustomParts
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.machine import Rank
from sf_core.sampling.matchmaker import PolicyMapping
from sf_core.storage.checkpoint_format import CheckpointFormat
from sf_core.storage.folder import RunFolder
from sf_core.storage.starting_point import StartingPoint
from sf_core.training.algorithm_plan import AlgorithmPlan, LearnerTerms
from sf_core.training.compilation import NOT_COMPILED, Compilation
from sf_core.training.layout import Layout
from sf_core.training.progress import TrainingRun
from sf_core.workers.messages import EnvCall, ModelFactory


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
    actor_models: list[ModelFactory]  # one for each device that acts
    folder: RunFolder
    format: CheckpointFormat
    start: StartingPoint


@dataclass(frozen=True)
class Job:
    """A run with everything decided. In its `config`, nothing is left to be sized or drawn."""

    config: Config
    algorithm: AlgorithmPlan
    layout: Layout
    make_env: CloudpickledEnvFactory
    spec: EnvSpec
    mapping: PolicyMapping
    policies: list[PolicyJob]
    rank: Rank
    env_device: str
    too_small_for_gpu: bool  # so --device=auto left one unused
    demonstrations: Sequence[Demonstration] = ()
    run_id: str = ""
    has_callback: bool = False
    env_calls: Sequence[EnvCall] = ()  # that the resumed run had made
    unsaved_env_calls: Sequence[str] = ()  # the names of those whose arguments could not be stored
    cannot_repeat: str = ""  # why the same command would not give the same agent
    compilation: Compilation = NOT_COMPILED
    full_restarts: int = 0  # so far, within this command
    first_env: int = 0  # the envs of lower ranks come before
    all_envs: int | None = None  # of all ranks, if there are several

    @property
    def batch(self) -> BatchConfig:
        """The shape of the batch that a learner gathers from the envs."""
        return self.algorithm.collected_batch(self.config, self.spec)

    def learner_terms(self, policy: int, seed: int) -> LearnerTerms:
        device, sizes = self.policies[policy].learner_model.device, (self.frames_per_step, self.batch.samples)
        return LearnerTerms(self.config, policy, seed, device, *sizes, self.demonstrations)

    def folder_of(self, policy: int) -> RunFolder:
        """Return a policy's folder as it is now, since another run may have taken its name."""
        return self.policies[policy].folder.home_of(self.run_id)

    @property
    def frames_per_step(self) -> int:
        """The frames that one step of one agent counts as, in curves and budgets."""
        return self.spec.frameskip if self.config.saving.summaries_use_frameskip else 1

    @property
    def all_agents(self) -> int:
        """The agents, or copies of a vector env, that all ranks train on side by side."""
        return (self.all_envs or self.layout.num_workers * self.layout.num_envs_per_worker) * self.spec.num_agents
