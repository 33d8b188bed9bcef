"""What a sweep and a search need of the place where their trials run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sf_core.sweeping.trial import Trial


class Backend(ABC):
    """Runs trials, up to `lanes` at a time."""

    lanes: int

    @property
    @abstractmethod
    def pending(self) -> int:
        """The number of trials that were submitted, and that `poll` has not returned yet."""

    @abstractmethod
    def submit(self, trials: Sequence[Trial]) -> None:
        """Have the trials run, each when there is room."""

    @abstractmethod
    def poll(self) -> list[Trial]:
        """Wait briefly, and return the trials that have ended since the last call."""

    @abstractmethod
    def cancel(self, trial: Trial) -> None:
        """Tell a running trial to save and end. `poll` returns it once it has."""

    @abstractmethod
    def close(self) -> None:
        """Cancel every pending trial."""
