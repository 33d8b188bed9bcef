"""A batch of envs that step together: the only env interface that sampling uses."""

import contextlib
import copy
import dataclasses
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from sf_core.envs.adapters import Adapter, FinishedEpisodes, Outcome, SingleEnv, StepOutputs, batch_size_of
from sf_core.envs.arrays import Array, Device, non_finite_rows, to_numpy
from sf_core.envs.copy_scores import Diverged
from sf_core.envs.family import EnvContext, building
from sf_core.envs.games import MultiAgentAdapter, as_game
from sf_core.envs.infos import mean_episode
from sf_core.envs.last_step import LastStep
from sf_core.envs.seeds import seed_after, seed_spaces
from sf_core.envs.simulators import build_env, close_env
from sf_core.envs.spec import EnvSpec
from sf_core.envs.vector import VectorEnvs
from sf_core.errors import EnvFault, SimulatorLost, UsageError, describe_shortage, is_cuda_error

EnvFactory = Callable[[], Any]
OnFault = Callable[[str, BaseException | None], None]  # It is given a description, and what the env raised.

NO_ENV = -1
RANDOM_STEPS_AT_ONCE = 32  # Drawing one action takes longer than a cheap env's step.


@dataclasses.dataclass
class Member:
    """One env of a batch, with what is needed to rebuild it."""

    make_env: EnvFactory
    context: EnvContext
    first_index: int
    env: Any = None
    adapter: Adapter = dataclasses.field(init=False)

    def reset(self, seed: int, into: StepOutputs) -> None:
        seed_spaces(self.env, seed)
        self.adapter.reset(seed, into)

    def close(self, is_simulator: bool = False) -> None:
        env = self.env
        self.env = None
        if env is not None:
            close_env(env, is_simulator)


class EnvBatch:
    """`count` envs of one kind, stepped together as `width` agents. An agent's row is its batch index.

    Envs are added one by one, and `first` holds their initial observations. With `on_fault`, an env that raises or
    diverges is reported to it and rebuilt, but a simulator raises `SimulatorLost`. `busy[0]` holds the index of the env
    being called. With a `device`, the batch is one simulator, and its arrays are tensors there.
    """

    def __init__(
        self,
        spec: EnvSpec,
        count: int,
        on_fault: OnFault | None = None,
        busy: np.ndarray | None = None,
        device: Device = None,
    ) -> None:
        self.spec = spec
        self.width = count * spec.num_agents
        self.device = device
        self.first = StepOutputs.allocate(spec, self.width, device)
        self.rebuilt_indices: list[int] = []  # The last step rebuilt the envs of these batch indices.
        self.lost_indices: list[int] = []  # It lost the episodes at those, and of any copies that diverged.
        self._on_fault = on_fault
        self._busy = (np.zeros(1, np.int64) if busy is None else busy).data
        self._float_keys = [key for key, (_, dtype) in spec.inputs.items() if dtype.kind == "f"]
        self._last_step = LastStep(spec, self.first, device)
        self._members: list[Member] = []
        self._calls: dict[str, tuple[Any, ...]] = {}

    def add(self, make_env: EnvFactory, context: EnvContext, random_steps: int = 0) -> None:
        """Build and reset one more env, then take `random_steps` random actions to decorrelate it from the others."""
        self._members.append(member := Member(make_env, context, len(self._members) * self.spec.num_agents))
        self._build(member, self.first, random_steps)

    def restart(self) -> None:
        """Reset every env with its first seed."""
        for member in self._members:
            self._reset_env(member, self.first)
        self._last_step = LastStep(self.spec, self.first, self.device)

    def spread_time_limits(self) -> None:
        """Have the copies of each simulator reach their first time limits at different steps."""
        for member in self._members:
            if isinstance(member.adapter, VectorEnvs):
                member.adapter.spread_time_limits(np.random.default_rng([member.context.seed, 2]))

    def step(self, actions: Array, out: StepOutputs) -> FinishedEpisodes:
        """Apply `actions`, [width, action columns], write the results to `out`, and return the episodes that ended.

        On a device, those come only from `catch_up`.
        """
        finished = self._step_envs(actions, out)
        if self.spec.last_step_fields:
            self._last_step.write(actions, out)
        return finished

    def catch_up(self) -> list[Outcome]:
        """Return the outcome of each step on a device since the last call. The host waits for the device here."""
        member = self._members[0]
        try:
            return list(member.adapter.catch_up())
        except Diverged as error:
            raise SimulatorLost(f"env {member.context.env_index}, which {error}") from None

    def take_log(self) -> dict[str, float]:
        """Return the means of what the envs have logged since the last call."""
        logs = [log for member in self._members if (log := member.adapter.take_log())]
        return mean_episode(logs)

    def ended_games(self) -> list[int]:
        """Return the first batch index of each multi-agent env whose game ended in the last step."""
        return [member.first_index for member in self._members if member.adapter.game_over]

    def shape_rewards(self, index: int, scheme: Any) -> None:
        """Set the reward shaping of the agent at batch index `index`."""
        member = self._members[index // self.spec.num_agents]
        member.adapter.call("set_reward_shaping", (copy.deepcopy(scheme), index - member.first_index))

    def call(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Call a method of every env. The latest call of each method is repeated on any env that is built later."""
        self._calls.pop(method, None)
        self._calls[method] = arguments
        for member in self._members:
            member.adapter.call(method, arguments)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for member in self._members:
                closing.callback(member.close, self.spec.is_simulator)

    def _reset_env(self, member: Member, into: StepOutputs) -> None:
        member.reset(member.context.seed, into)

    def _step_env(self, member: Member, action: Any, out: StepOutputs, finished: FinishedEpisodes) -> None:
        member.adapter.step(action, out, finished)

    def _step_envs(self, actions: Array, out: StepOutputs) -> FinishedEpisodes:
        out.terminated[...] = False
        out.truncated[...] = False
        out.valid[...] = True
        finished: FinishedEpisodes = []
        faults: dict[int, tuple[str, BaseException | None]] = {}  # The keys are the envs' first batch indices.
        for member, action in zip(self._members, self._decode(actions), strict=True):
            self._busy[0] = member.context.env_index
            try:
                self._step_env(member, action, out, finished)
            except (Exception, SystemExit) as error:
                faults[member.first_index] = self._describe_fault(member, error), error
        self._busy[0] = NO_ENV
        self.lost_indices = []
        if self._batched:  # Such an env sets aside its own copies that diverge.
            for member in self._members:
                self.lost_indices += member.adapter.diverged
        else:
            for index, source in self._non_finite_outputs(out):
                first_index = index - index % self.spec.num_agents
                faults.setdefault(first_index, (f"gave NaN or infinity as its {source}.", None))

        if not faults:
            self.rebuilt_indices = []
            return finished
        self.rebuilt_indices = [first + offset for first in faults for offset in range(self.spec.num_agents)]
        self.lost_indices += self.rebuilt_indices
        for first_index, fault in faults.items():
            self._rebuild(self._members[first_index // self.spec.num_agents], *fault, out)
        return [each for each in finished if each[0] - each[0] % self.spec.num_agents not in faults]

    def _describe_fault(self, member: Member, error: BaseException) -> str:
        """Describe what an env has raised, or raise it in turn if the env is not to be rebuilt."""
        if isinstance(error, Diverged):
            return str(error)
        if self._on_fault is None and isinstance(error, SystemExit):  # Its exit code might be 0.
            raise EnvFault(
                f"Env {member.context.env_index} called sys.exit. Have it end its episode instead."
            ) from error
        # A new env in this process would fail as well.
        is_lasting = isinstance(error, EnvFault | UsageError) or is_cuda_error(error)
        if self._on_fault is None or is_lasting or (self.spec.is_simulator and describe_shortage(error)):
            raise error
        return "raised:\n" + "".join(traceback.format_exception(error)).rstrip()

    def _build(self, member: Member, into: StepOutputs, random_steps: int = 0) -> None:
        context = member.context
        self._busy[0] = context.env_index
        with building(context):
            member.env = build_env(member.make_env)
        game = as_game(member.env) if self.spec.agents else None
        size = len(game.agents) if game else batch_size_of(member.env)
        if (size or 1) != self.spec.num_agents:
            raise EnvFault(f"One env has {size or 1} slots and another {self.spec.num_agents}. Make them all alike.")
        self._batched = size is not None and not game
        adapter: Adapter
        if game:
            adapter = MultiAgentAdapter(game, self.spec, member.first_index)
        elif self._batched:
            adapter = VectorEnvs(member.env, self.spec, member.first_index, self.device)
        else:
            adapter = SingleEnv(member.env, self.spec, member.first_index)
        member.adapter = adapter
        for method, arguments in self._calls.items():
            adapter.call(method, arguments)
        with building(context):  # Some envs start their simulator only now.
            if self.spec.is_simulator:  # Its first step may compile for minutes, which only the start has time for.
                member.reset(context.seed, into)
                self._play_at_random(adapter, 1, np.random.default_rng(0))
            self._reset_env(member, into)
        self._play_at_random(adapter, random_steps, np.random.default_rng([context.seed, 1]))
        for key in self._float_keys:
            if not np.isfinite(rows := to_numpy(into.obs[key][adapter.indices])).all():
                name = self.spec.non_finite_field(key, rows)
                raise FloatingPointError(
                    f"Env {context.env_index} starts with NaN or infinity in observation {name!r}."
                )
        self._busy[0] = NO_ENV

    def _rebuild(self, member: Member, fault: str, error: BaseException | None, out: StepOutputs) -> None:
        if self._on_fault is None:
            raise EnvFault(f"Env {member.context.env_index} {fault} Return finite numbers.")
        description = f"env {member.context.env_index}, which {fault}"
        if self.spec.is_simulator:
            raise SimulatorLost(description) from error
        self._on_fault(description, error)
        self._busy[0] = member.context.env_index
        with contextlib.suppress(Exception, SystemExit):  # It is broken already.
            member.close()
        member.context = dataclasses.replace(member.context, seed=seed_after(member.context.seed, 1))
        self._build(member, out)
        indices = member.adapter.indices
        out.rewards[indices] = 0
        out.terminated[indices] = True
        out.truncated[indices] = False
        out.valid[indices] = False

    def _non_finite_outputs(self, out: StepOutputs) -> Iterator[tuple[int, str]]:
        for row in _non_finite_rows(out.rewards):
            yield row, "reward"
        for key in self._float_keys:
            for row in _non_finite_rows(out.obs[key]):
                yield row, f"observation {self.spec.non_finite_field(key, out.obs[key][row])!r}"
        if self._float_keys and len(truncated := out.truncated.nonzero()[0]):
            for key in self._float_keys:
                for row in _non_finite_rows(final := out.final_obs[key][truncated]):
                    yield int(truncated[row]), f"final observation {self.spec.non_finite_field(key, final[row])!r}"

    def _decode(self, rows: Array) -> Iterable[Any]:
        """Convert the batch's action rows to one action per env."""
        if self.spec.agents:
            return rows.reshape(-1, self.spec.num_agents, rows.shape[1])
        if self._batched:
            size = self.spec.num_agents
            return [self.spec.actions.decode(rows[first : first + size]) for first in range(0, len(rows), size)]
        return self.spec.actions.decode_each(rows)

    def _play_at_random(self, adapter: Adapter, steps: int, random: np.random.Generator) -> None:
        inputs = {key: array[adapter.indices] for key, array in self.first.obs.items()}
        at_once = 1 if any(kind.masks for kind in self.spec.kinds) else RANDOM_STEPS_AT_ONCE
        for taken in range(0, steps, at_once):
            for action in self._decode(self.spec.random_actions(random, inputs, min(at_once, steps - taken))):
                adapter.step(action, self.first, [])
        adapter.forget_scores()  # An episode that began with random play is not the policy's score.


def _non_finite_rows(array: np.ndarray) -> list[int]:
    return [] if (rows := non_finite_rows(array)) is None else rows.nonzero()[0].tolist()
