"""Weights on their way from the learner to the actors, through host shared memory and without a lock."""

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.models.devices import staging_buffer, wait_for
from sf_core.sampling.shared_arrays import SharedArrays

BEING_WRITTEN = -1


class SharedWeights:
    """Two copies, written in turn, each stamped with its version once it is whole.

    A reader checks that the stamp is the same after its read as before, and otherwise reads again. Nobody
    waits for anybody, so a killed process blocks no other. No CUDA tensor crosses a process boundary.
    """

    def __init__(self, model: nn.Module) -> None:
        size = sum(tensor.numel() for tensor in _tensors(model))
        self._arrays = SharedArrays({"copies": ((2, size), np.float32), "stamps": ((2,), np.int64)})
        self._arrays["stamps"][:] = BEING_WRITTEN
        self._staging: Tensor | None = None

    @torch.no_grad()
    def publish(self, model: nn.Module, version: int) -> None:
        stamps = self._arrays["stamps"]
        flat = torch.cat([tensor.flatten().float() for tensor in _tensors(model)])
        older = int(stamps.argmin())
        stamps[older] = BEING_WRITTEN
        torch.from_numpy(self._arrays["copies"][older]).copy_(flat)
        stamps[older] = version

    @torch.no_grad()
    def refresh(self, model: nn.Module, version: int) -> int:
        """Load the newest weights into a model that holds `version`, and return the version that it holds now."""
        stamps = self._arrays["stamps"]
        if stamps.max() <= version:
            return version
        tensors = _tensors(model)
        device = tensors[0].device
        if self._staging is None:
            self._staging = staging_buffer(self._arrays["copies"].shape[1:], torch.float32, device)
        while True:
            newer = int(stamps.argmax())
            version = int(stamps[newer])
            self._staging.copy_(torch.from_numpy(self._arrays["copies"][newer]))
            if version != BEING_WRITTEN and stamps[newer] == version:
                break
        flat = self._staging.to(device, non_blocking=True)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))
        wait_for(device)
        return version


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
