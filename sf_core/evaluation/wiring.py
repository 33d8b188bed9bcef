"""Setting up evaluators, for a training run or for the `eval` command."""

import math
from collections.abc import Callable, Sequence

from sf_core.envs.context import EnvContext
from sf_core.envs.seeds import derive_seeds
from sf_core.evaluation.worker import EvaluationSetup, EvaluationWorker
from sf_core.learning.weights import SharedWeights
from sf_core.processes.event_loop import EventLoop
from sf_core.processes.process_id import ProcessId, Role
from sf_core.sampling.evaluation import share_out


def wire_evaluation(
    setup: EvaluationSetup,
    snapshots: Sequence[SharedWeights],
    episodes: int,
    workers: int,
    most_envs: int,
    seed: int,
    event_loop: Callable[[ProcessId], EventLoop] = EventLoop,
    policy: int = 0,
    first: tuple[int, int] = (0, 0),
) -> list[EventLoop]:
    """Make evaluators that play `episodes` between them, on up to `most_envs` each, and return their loops.

    `first` has the first worker's index and the first env's, which come after those of training.
    """
    event_loops, games = [], setup.spec.games
    for worker, share in enumerate(share_out(episodes, workers)):
        count = math.ceil(min(share, most_envs) / games)
        own_seed, *seeds = derive_seeds(seed, 0, f"evaluator {worker}", count + 1)
        envs = [
            EnvContext(
                first[0] + worker, index, first[1] + worker * most_envs + index, seeds[index], device=setup.env_device
            )
            for index in range(count)
        ]
        event_loops.append(home := event_loop(ProcessId(Role.EVALUATOR, policy + worker)))
        EvaluationWorker(home, setup, snapshots, envs, share_out(share, count * games), own_seed, policy)
    return event_loops
