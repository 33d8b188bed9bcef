"""Which work of a run is compiled, and why the rest is not."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from sf_core.compiling.compiler import EAGER, Compiler, Output
from sf_core.compiling.replay import Replay
from sf_core.compiling.tracing import CompileError, trace
from sf_core.compiling.xla import Xla
from sf_core.errors import UsageError
from sf_core.models.actor_critic import ActorCritic

ACTING = "acting"
LEARNING = "learning"
TOO_SHORT = "the run is too short to gain from it"
FEWEST_STEPS = 1000  # Fewer optimiser steps than this take less time eagerly than JAX does to start.
SAMPLES_PER_STEP = 4096  # A larger minibatch counts as that many more steps.
RECURRENT_COST = 4  # An eager step with a recurrent core takes at least this many times as long.
MOST_PARAMETERS = 1_000_000  # With more, the arithmetic outweighs PyTorch's cost for each operator, and threads pay.


class Work(NamedTuple):
    """Something that a run does often, such as acting."""

    models: list[ActorCritic]
    on_cpu: bool
    rehearse: Callable[[Compiler], object]  # It builds whatever does the work, with this compiler.
    obstacle: str = ""  # It says why the work cannot be compiled, if that is known already.


@dataclasses.dataclass(frozen=True)
class Compilation:
    """For each kind of work, by name, why it runs eagerly. An empty reason means that `xla` has it."""

    reasons: dict[str, str]
    xla: Xla
    replays_acting: bool = False  # A replay is slower than XLA, but takes no time to start.

    def compiler_for(self, name: str, threads: int = 1) -> Compiler:
        if name == ACTING and self.replays_acting:
            return Replay()
        return EAGER if self.reasons[name] else dataclasses.replace(self.xla, threads=threads)

    def __str__(self) -> str:
        compiled = " and ".join(name for name, reason in self.reasons.items() if not reason)
        if not compiled:
            return f"Compiled: nothing, because {[*self.reasons.values()][-1]}"
        eager = (f". {name.capitalize()} runs eagerly, because {why}" for name, why in self.reasons.items() if why)
        return f"Compiled: {compiled}, by XLA{''.join(eager)}"


NOT_COMPILED = Compilation(dict.fromkeys((ACTING, LEARNING), "--compile is off"), Xla())


def compile_work(
    mode: str,
    works: Mapping[str, Work],
    optimizer_steps: float,
    batch_size: int,
    while_waiting: Callable[[], object] = bool,
    on_start: Callable[[], object] = bool,
) -> Compilation:
    """Compile what `--compile=mode` asks for. The choice depends on neither the cache nor the clock.

    `on_start` is called first if there is anything to compile, and `while_waiting` often until that is done.
    """
    steps = optimizer_steps * max(1, batch_size / SAMPLES_PER_STEP)
    reasons = {
        name: next((why for applies, why in _against(mode, work, steps) if applies), "") for name, work in works.items()
    }
    xla = Xla(is_required=mode == "on")
    if not (xla.is_required and any(reasons.values())):
        chosen = {name: work for name, work in works.items() if not reasons[name]}
        if chosen:
            on_start()
        reasons |= _compile_ahead(xla.calling(while_waiting), chosen)
    for name, reason in reversed(reasons.items()):
        if reason and xla.is_required:
            raise UsageError(f"--compile=on, but {name} cannot be compiled, because {reason}. Use --compile=auto.")
    is_built_in = ACTING in works and not any(model.custom_parts for model in works[ACTING].models)
    return Compilation(reasons, xla, replays_acting=is_built_in and reasons[ACTING] == TOO_SHORT)


class _Rehearsal(Compiler):
    """Only traces. With `twice`, it checks that a second trace is the same, since a user's module may not repeat."""

    is_eager = False

    def __init__(self, twice: bool) -> None:
        self.programs: list[str] = []
        self._twice = twice

    def bind(self, function: Callable[[], Output]) -> Callable[[], Output]:
        traces = [trace(function) for _ in range(1 + self._twice)]
        if (
            self._twice
            and len({(each.program, *(tensor.numpy().tobytes() for tensor in each.inputs)) for each in traces}) > 1
        ):
            raise CompileError("the model computes something else in Python at each call")
        self.programs.append(traces[0].program)
        return function


def _compile_ahead(xla: Xla, works: Mapping[str, Work]) -> dict[str, str]:
    """Give `xla` the executables for each kind of work. Return why that failed, for those where it did."""
    names: dict[str, str] = {}
    failures = {}
    for name, work in works.items():
        try:
            work.rehearse(rehearsal := _Rehearsal(twice=any(model.custom_parts for model in work.models)))
            names |= dict.fromkeys(rehearsal.programs, name)
        except CompileError as error:
            failures[name] = str(error)
        except UsageError:
            raise
        except Exception as error:  # If it is the model's own fault, the eager run reports it in full.
            failures[name] = f"tracing it raised {type(error).__name__}"
    results = zip(names.values(), xla.compile(names), strict=True)
    return failures | {name: str(result) for name, result in results if isinstance(result, CompileError)}


def _against(mode: str, work: Work, optimizer_steps: float) -> Iterator[tuple[bool, str]]:
    yield mode == "off", "--compile is off"
    yield not work.on_cpu, "it runs on a GPU"
    yield any(model.spec.has_images for model in work.models), "the model reads images"
    yield any(model.precision is not torch.float32 for model in work.models), "--precision is bfloat16"
    yield bool(work.obstacle), work.obstacle
    if mode == "auto":
        size = max(sum(map(torch.numel, model.parameters())) for model in work.models)
        yield size > MOST_PARAMETERS, f"the model has over {MOST_PARAMETERS:,} parameters"
        cost = RECURRENT_COST if work.models[0].state_size else 1
        yield optimizer_steps * cost < FEWEST_STEPS, TOO_SHORT
