"""This process's rank among those that torchrun started. This module imports no PyTorch."""

import os
from dataclasses import dataclass

from sf_core.errors import UsageError

LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Rank:
    """One trainer's place in a distributed run. The defaults describe a run with a single rank."""

    index: int = 0
    size: int = 1
    local_index: int = 0  # among the ranks of this host
    local_size: int = 1  # too low where the launcher does not say
    address: tuple[str, int] = ("", 0)  # of the store where ranks meet
    hosts_store: bool = False
    may_restart: bool = False

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone reads and writes the run folder."""
        return self.index == 0

    @classmethod
    def detect(cls) -> "Rank":
        """Read the rank from torchrun's environment variables, if they are set."""
        if not all(name in os.environ for name in LAUNCH_VARIABLES):
            return cls()
        index, size, local_index = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK")
        local_size = _number("LOCAL_WORLD_SIZE", 1)
        if not 0 <= index < size:
            raise UsageError(f"RANK is {index} and WORLD_SIZE is {size}. Unset them, or start this with torchrun.")
        return cls(
            index,
            size,
            local_index,
            local_size,
            (os.environ["MASTER_ADDR"], _number("MASTER_PORT")),
            hosts_store=index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            # Nodes that come and go restart the others, whatever --max-restarts is.
            may_restart=_number("TORCHELASTIC_MAX_RESTARTS") > 0 or size > local_size,
        )


def _number(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name, default))
    except ValueError:
        raise UsageError(f"{name} is not a number. Unset it, or start this with torchrun.") from None
