"""The workers that score weights. They share no queue and no random numbers with training."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sf_core.envs.family import EnvContext
from sf_core.envs.infos import Episode
from sf_core.envs.numbered import NumberedEnvs, rounds_needed, share_of_rounds
from sf_core.envs.seeds import own_randomness
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError
from sf_core.evaluation.episodes import Evaluation, PlayerAssignment
from sf_core.learning.weights import SharedWeights
from sf_core.processes.cloudpickled import CloudpickledEnvFactory
from sf_core.processes.event_loop import EventLoop, Loop, Worker
from sf_core.processes.messages import ProcessId, Report, Role
from sf_core.workers.messages import ModelFactory

STEPS_PER_TURN = 16


@dataclass(frozen=True)
class EvaluationSetup:
    """The env that is played, and who plays it."""

    make_env: CloudpickledEnvFactory
    spec: EnvSpec
    deterministic: bool
    env_device: str
    patience: float = math.inf  # It gives up after this many steps without an episode's end.
    most_faults: int = 0  # An env is rebuilt after each of these.
    shares_generators: bool = False  # This is quicker, for an env that is known not to use the global ones.
    models: Sequence[ModelFactory | None] = ()  # None plays at random
    assignment: PlayerAssignment | None = None


@dataclass(frozen=True)
class Evaluated(Report):
    """Episodes that an evaluator has played since its last report. One with none says that it has begun,
    or if it is `complete`, that it has given up.
    """

    env_steps: int  # The weights were trained for this many frames.
    episodes: list[tuple[int, Episode]]  # Each episode comes with its number.
    complete: bool
    policy: int = 0


class EvaluationWorker(Worker):
    """Plays the newest snapshot whenever it is idle, on the same seeds each time."""

    def __init__(
        self,
        event_loop: Loop,
        setup: EvaluationSetup,
        snapshots: Sequence[SharedWeights],  # There is one for each model that does not play at random.
        episodes: int,  # All the evaluators play this many together.
        envs: Mapping[EnvContext, range],  # Each env has its share of the rounds.
        seed: int,
        policy: int,
    ) -> None:
        super().__init__(event_loop)
        self._setup = setup
        self._snapshots = snapshots
        self._episodes = episodes
        self._shares = envs
        self._seed = seed
        self._envs: NumberedEnvs | None = None
        self._evaluation: Evaluation | None = None
        self._env_steps = -1
        self._policy = policy
        self._steps_waited = 0
        self._faults = 0

    def start(self) -> Iterator[str]:
        yield "building the model"
        with own_randomness(0):
            self._models = [each.build().to(each.device).for_acting() if each else None for each in self._setup.models]
        on_fault = self._count_fault if self._setup.most_faults else None
        shares = list(self._shares.values())
        busy = self.event_loop.busy_env
        setup = self._setup
        self._envs = NumberedEnvs(
            setup.spec, self._episodes, shares, self._seed, on_fault, busy, setup.shares_generators
        )
        for number, context in enumerate(self._shares, 1):
            yield f"env {number} of {len(shares)}"
            self._envs.add(self._setup.make_env, context)

    def work(self) -> bool:
        if self._evaluation is None:
            self._evaluation = self._begin()
        if self._evaluation is None:
            return False
        episodes = []
        with self.timed("evaluating"), own_randomness(0):
            for _ in range(STEPS_PER_TURN):
                if not self._evaluation.done:
                    episodes += self._evaluation.step()
        self._steps_waited = 0 if episodes else self._steps_waited + STEPS_PER_TURN
        if self._steps_waited > self._setup.patience:
            self.event_loop.report(Evaluated(self._env_steps, [], True, self._policy))
            self._evaluation = None
            return False
        if episodes:
            self.event_loop.report(Evaluated(self._env_steps, episodes, self._evaluation.done, self._policy))
        if self._evaluation.done:
            self._evaluation = None
        return True

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()

    def _count_fault(self, fault: str, error: BaseException | None) -> None:
        self._faults += 1
        if self._faults > self._setup.most_faults:
            raise RunError(f"It lost {fault}")

    def _begin(self) -> Evaluation | None:
        assert self._envs is not None
        previous = self._env_steps
        pairs = zip(self._snapshots, filter(None, self._models), strict=True)
        self._env_steps = max((weights.refresh(model, previous) for weights, model in pairs), default=0)
        if self._env_steps == previous:
            return None
        self.event_loop.report(Evaluated(self._env_steps, [], False, self._policy))
        if previous >= 0:  # New envs stand at the start already.
            with own_randomness(0):
                self._envs.restart()
        return Evaluation(self._envs, self._models, self._setup.deterministic, self._setup.assignment)


def wire_evaluation(
    setup: EvaluationSetup,
    snapshots: Sequence[SharedWeights],
    episodes: int,
    workers: int,
    most_envs: int,
    seed: int,
    event_loop: Callable[[ProcessId], EventLoop] = EventLoop,
    policy: int = 0,
    first_worker: int = 0,
    first_env: int = 0,
) -> list[EventLoop]:
    """Make evaluators that play `episodes` between them, on up to `most_envs` each, and return their loops.

    The indices of workers and envs start at `first_worker` and `first_env`, after those of training.
    """
    spec = setup.spec
    count = min(rounds_needed(episodes, spec), workers * math.ceil(most_envs / spec.games))
    event_loops = []
    for worker in range(min(workers, count)):
        envs = {
            EnvContext(
                worker_index=first_worker + worker,
                slot_index=slot,
                env_index=first_env + worker * most_envs + slot,
                device=setup.env_device,
            ): share_of_rounds(episodes, spec, env, count)
            for slot, env in enumerate(range(worker, count, workers))
        }
        event_loops.append(home := event_loop(ProcessId(Role.EVALUATOR, policy + worker)))
        EvaluationWorker(home, setup, snapshots, episodes, envs, seed, policy)
    return event_loops
