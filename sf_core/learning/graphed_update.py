"""A learner's whole update as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from sf_core.algo.schedules import Scheduled
from sf_core.learning.batcher import Batch
from sf_core.models.cuda_graphs import Graphed

Stats = dict[str, Tensor]


class GraphedUpdate:
    """Runs `update(batch, minibatch order, scheduled values)` as a CUDA graph.

    A graph fixes its input shapes and `settings`, so it is captured again if they change.
    """

    def __init__(self, update: Callable[[Batch, Tensor, Scheduled], Stats], device: torch.device) -> None:
        self._update, self._device = update, device
        self._captured_with: object = None

    def __call__(self, batch: Batch, order: Tensor, scheduled: Scheduled, settings: object) -> Stats:
        numbers = {name: torch.tensor(value) for name, value in scheduled._asdict().items() if value is not None}
        inputs = batch.flat() | numbers | {"order": order}
        needed = settings, {name: tensor.shape for name, tensor in inputs.items()}
        if needed != self._captured_with:
            buffers = {name: torch.empty_like(tensor, device=self._device) for name, tensor in inputs.items()}
            self._graph, self._captured_with = Graphed(self._from_flat, buffers, "cuda_graph_updates"), needed
        return self._graph(inputs)

    def _from_flat(self, inputs: dict[str, Tensor]) -> Stats:
        scheduled = Scheduled(inputs["gamma"], inputs.get("exploration_loss_coeff"), inputs.get("balance_loss_coeff"))
        return self._update(Batch.from_flat(inputs), inputs["order"], scheduled)
