"""What identifies a process of a run."""

import enum
from dataclasses import dataclass


class Role(enum.StrEnum):
    """What a process does. The values are the names that the log shows."""

    LEARNER = "learner"
    ROLLOUT = "rollout worker"
    INFERENCE = "inference worker"
    EVALUATOR = "evaluator"
    ENV_PROBE = "env probe"
    TRAINER = "trainer"  # every worker, in serial mode


@dataclass(frozen=True)
class ProcessId:
    """A role, and an index among the processes of that role unless it has only one."""

    role: Role
    index: int | None = None

    def __str__(self) -> str:
        return str(self.role) if self.index is None else f"{self.role} {self.index}"


def learner_id(policy: int, policies: int) -> ProcessId:
    return ProcessId(Role.LEARNER, policy if policies > 1 else None)
