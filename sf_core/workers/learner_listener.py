"""How optional features attach to a learner."""

from collections.abc import Iterator

from sf_core.workers.messages import ForLearner


class LearnerListener:
    """Hooks that a `LearnerWorker` calls in its own process, on each of its listeners in turn."""

    def on_start(self) -> Iterator[str]:
        """Prepare, before the model is built. Yield a line of progress before each slow part."""
        yield from ()

    def on_restore(self) -> None:
        """Called once the algorithm holds its first weights, before any actor has them."""

    def before_update(self) -> bool:
        """Return whether the update may go ahead. If not, its batch is dropped."""
        return True

    def after_update(self, env_steps_before: int, stats: dict[str, float] | None) -> None:
        """Called before the new weights are published. It may add to `stats`, which is None for a skipped update."""

    def on_command(self, command: ForLearner) -> None:
        """Called with each command for this learner, between two updates."""
