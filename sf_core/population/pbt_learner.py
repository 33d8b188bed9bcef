"""The learner's side of population-based training: passing on its weights, and taking another policy's."""

from dataclasses import dataclass

from sf_core.algo.population import Hyperparameters
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.checkpoints import CheckpointStore
from sf_core.learning.multi_agent_batcher import MultiAgentBatcher
from sf_core.processes.messages import Report
from sf_core.workers.learner import LearnerWorker
from sf_core.workers.learner_listener import LearnerListener
from sf_core.workers.messages import ForLearner


@dataclass(frozen=True)
class ExportWeights(ForLearner):
    """Write a checkpoint for another policy to take."""

    recipient: int


@dataclass(frozen=True)
class WeightsExported(Report):
    """The answer to `ExportWeights`."""

    recipient: int


@dataclass(frozen=True)
class SetHyperparameters(ForLearner):
    """Train with these hyperparameters from now on."""

    hyperparameters: Hyperparameters
    imports_weights: bool  # first take the checkpoint that was exported for this policy


class PbtLearner(LearnerListener):
    """Carries out PBT's commands."""

    def __init__(self, learner: LearnerWorker) -> None:
        self._learner, self._checkpointer = learner, learner.checkpointer

    def on_command(self, command: ForLearner) -> None:
        match command:
            case ExportWeights(_, recipient):
                self._export_weights(recipient)
                self._learner.event_loop.report(WeightsExported(recipient))
            case SetHyperparameters(_, hyperparameters, imports_weights):
                if imports_weights:
                    self._import_weights()
                self._checkpointer.set_hyperparameters(self._learner.algorithm, hyperparameters)

    def _export_weights(self, recipient: int) -> None:
        folder, checkpoint = self._checkpointer.folder, self._checkpointer.pack(self._learner.algorithm)
        CheckpointStore(folder.checkpoints).write(checkpoint, folder.of_policy(recipient).exported_weights)

    def _import_weights(self) -> None:
        """Load the donor's weights and optimiser as the next version, and drop the samples of the old ones."""
        learner, algorithm, path = self._learner, self._learner.algorithm, self._checkpointer.folder.exported_weights
        with learner.changing_weights():
            checkpoint = open_checkpoint(path)
            path.unlink()
            self._checkpointer.format.restore_model(checkpoint, algorithm.model)
            self._checkpointer.format.restore_optimizer(checkpoint, algorithm.model, algorithm.optimizer)
            algorithm.set_lr(float(checkpoint["curr_lr"]))
            algorithm.train_step += 1
        assert isinstance(learner.batcher, MultiAgentBatcher)
        learner.batcher.discard_older_than(algorithm.train_step)
        learner.publish_weights()
