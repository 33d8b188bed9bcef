"""How PPO fits into a run."""

import functools
from collections.abc import Iterator, Sequence

from sf_core.config.algorithms import SacConfig
from sf_core.config.flags import flags_of
from sf_core.config.sections import BatchConfig, Config
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.learning.algorithm import AlgorithmFactory
from sf_core.ppo.ppo import PPO, PPOConfig
from sf_core.training.algorithm_plan import AlgorithmPlan, LearnerTerms
from sf_core.workers.messages import ModelFactory


class PPOPlan(AlgorithmPlan):
    """PPO trains any model on any env, and learns from each batch as it is gathered."""

    how_to_explore = "explore more with --intrinsic_reward=on --exploration_loss_coeff=0.01"

    def check(self, config: Config, model: ModelFactory, ranks: int, demonstrations: Sequence[Demonstration]) -> None:
        if demonstrations:
            raise UsageError(
                "PPO learns only from its own steps. Run `sample-forge clone` on the demonstrations first, and give "
                "that run to --warm_start, or add --algo=SAC."
            )

    def collected_batch(self, config: Config, spec: EnvSpec) -> BatchConfig:
        return config.batch

    def factory(self, terms: LearnerTerms) -> AlgorithmFactory:
        config, warmup = terms.config, terms.config.algorithm.critic_warmup_env_steps
        sections, budget = (config.batch, config.loss, config.optimizer), config.run.train_for_env_steps
        ppo = PPOConfig(*sections, budget, terms.frames_per_step, terms.policy, config.exploration, warmup)
        return functools.partial(PPO, config=ppo, device=terms.device, seed=terms.seed)

    def optimizer_steps_per_step(self, config: Config) -> float:
        return config.batch.num_epochs / config.batch.batch_size

    def reads_values(self, config: Config) -> bool:
        return not (config.batch.recompute_values or config.loss.with_vtrace)

    def unused_flags(self, config: Config) -> dict[str, str]:
        return dict.fromkeys(flags_of(SacConfig), "the algorithm is PPO. Add --algo=SAC")

    def advice_for_learning(self, config: Config) -> Iterator[str]:
        if config.batch.num_epochs > 1:
            yield f"lower --num_epochs from {config.batch.num_epochs}"
        if config.batch.batch_size < 1024:
            yield f"raise --batch_size from {config.batch.batch_size}"

    def advice_for_idle_learner(self) -> str:
        return "learn more from each frame with a higher --num_epochs"
