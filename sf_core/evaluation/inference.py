"""Calling a trained model on NumPy arrays, as playback does, in the quickest way that needs no start-up."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sf_core.compiling.replay import Replay
from sf_core.envs.arrays import Array
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.devices import working_on
from sf_core.models.products import keep_packed
from sf_core.sampling.actor import power_of_two

# A model's size is its parameters, plus its state times this. Above the limit, its arithmetic outweighs its Python.
STATE_WEIGHT = 100
LARGEST_REPLAYED = 1_000_000
# A replay keeps every intermediate value, so a large batch is cut into pieces. Their rows times the size is limited.
MOST_ROWS = 4096
MOST_WORK = 2**26
# Rows are padded to a power of two. A batch larger than this is first cut at one, which wastes less.
MOST_PADDED_ROWS = 1024


class Inference:
    """Runs `function(obs, *others)`, which calls `model` and returns tensors. Each has a row for every agent.

    It takes NumPy arrays or tensors, and returns NumPy arrays on a CPU and tensors on a GPU. A small built-in model
    without images is replayed on a CPU, and computes only what `function` returns.
    """

    def __init__(self, model: ActorCritic, function: Callable[..., Sequence[Tensor]]) -> None:
        self._model = model
        self._function = function
        self._device = model.device
        size = sum(map(torch.numel, model.parameters())) + STATE_WEIGHT * model.state_size
        is_small = size <= LARGEST_REPLAYED and not model.spec.has_images
        self._is_replayed = self._device.type == "cpu" and is_small and not model.custom_parts
        self._most_rows = min(MOST_ROWS, power_of_two(MOST_WORK // size))
        self._replays: dict[int, tuple[Callable[[], object], list[np.ndarray], list[np.ndarray]]] = {}
        self._replaying = threading.Lock()
        if not self._is_replayed:
            keep_packed(model.parameters())

    def __reduce__(self) -> tuple[Any, ...]:
        return Inference, (self._model, self._function)  # A copy of a replay would not share memory with its arrays.

    def __call__(self, obs: Mapping[str, np.ndarray], *others: Array) -> list[Array]:
        arrays = [*obs.values(), *others]
        if not self._is_replayed:
            with torch.no_grad(), working_on(self._device):
                outputs = self._on_tensors(list(obs), [each.to(self._device) for each in self._tensors(obs, others)])
            return [each.numpy() if each.is_cpu else each for each in outputs]
        count = len(arrays[0])
        at_once = min(self._most_rows, max(MOST_PADDED_ROWS, power_of_two(count + 1) // 2))
        with self._replaying:
            if count <= at_once:
                return self._replay(obs, arrays)
            spans = (slice(first, first + at_once) for first in range(0, count, at_once))
            pieces = [self._replay(obs, [array[span] for array in arrays]) for span in spans]
        return [np.concatenate(each) for each in zip(*pieces, strict=True)]

    def _replay(self, obs: Mapping[str, np.ndarray], arrays: list[Array]) -> list[np.ndarray]:
        count = len(arrays[0])
        if (rows := power_of_two(count)) not in self._replays:
            self._record(list(obs), [np.zeros((rows, *each.shape[1:]), each.dtype) for each in arrays])
        replay, inputs, outputs = self._replays[rows]
        for staged, array in zip(inputs, arrays, strict=True):
            staged[:count] = array
        replay()
        return [output[:count].copy() for output in outputs]

    @torch.inference_mode(False)
    def _record(self, keys: list[str], examples: list[np.ndarray]) -> None:
        inputs = self._tensors(dict(zip(keys, examples, strict=False)), examples[len(keys) :])
        replay = Replay().bind(lambda: self._on_tensors(keys, inputs))
        staged, outputs = ([each.numpy() for each in tensors] for tensors in (inputs, replay()))
        self._replays[len(examples[0])] = replay, staged, outputs

    def _tensors(self, obs: Mapping[str, np.ndarray], others: Sequence[Array]) -> list[Tensor]:
        forms = self._model.spec.inputs
        inputs = [np.require(array, forms[key][1], ("C", "W")) for key, array in obs.items()]
        return [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in (*inputs, *others)]

    def _on_tensors(self, keys: list[str], tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._function(dict(zip(keys, tensors, strict=False)), *tensors[len(keys) :])
