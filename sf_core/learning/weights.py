"""Passing weights from the learner to the actors, through host shared memory and without a lock."""

import hashlib
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sf_core.envs.arrays import Device
from sf_core.sampling.shared_arrays import SharedArrays

BEING_WRITTEN = -1

_PLACES: weakref.WeakKeyDictionary[nn.Module, list[tuple[Any, str]]] = weakref.WeakKeyDictionary()


class SharedWeights:
    """Several copies of a model's weights in shared memory, each stamped with its version once fully written.

    A reader checks that the stamp is the same after its read as before, and otherwise reads again (a seqlock). No
    process waits for another, so a killed one blocks nobody. No CUDA tensor crosses a process boundary.

    If one process both writes and reads them, the copies may be on its `device` instead.
    """

    def __init__(self, model: nn.Module, copies: int = 2, device: Device = None) -> None:
        size = sum(tensor.numel() for tensor in _tensors(model))
        self._device = device
        self._arrays = SharedArrays({"copies": ((copies, size), np.float32), "stamps": ((copies,), np.int64)})
        self._arrays["stamps"][:] = BEING_WRITTEN
        self._views: dict[int, list[Tensor]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_views": {}}  # A pickled view would be a private copy.

    @torch.no_grad()
    def publish(self, model: nn.Module, version: int, copy: int | None = None) -> None:
        """Write the model's weights as `version`, over `copy` or else the oldest, unless that version is there."""
        stamps = self._arrays["stamps"]
        tensors = _tensors(model)
        if version in stamps.tolist():
            return
        older = int(stamps.argmin()) if copy is None else copy
        stamps[older] = BEING_WRITTEN
        _fence()
        if tensors[0].is_cpu or self._device:
            torch._foreach_copy_(self._views_of(older, tensors), tensors)
        else:  # This takes one transfer.
            shared = torch.from_numpy(self._arrays["copies"][older])
            flat = torch.empty_like(shared, device=tensors[0].device)
            torch._foreach_copy_(_laid_out(flat, tensors), tensors)
            shared.copy_(flat)
        _fence()
        stamps[older] = version

    def has_newer(self, version: int) -> bool:
        return max(self._arrays["stamps"].tolist()) > version

    def refresh(self, model: nn.Module, version: int) -> int:
        """Load the newest weights into a model that holds `version`, and return the version that it holds now."""
        stamps = self._arrays["stamps"]
        if not self.has_newer(version):
            return version
        while True:
            newer = int(stamps.argmax())
            version = int(stamps[newer])
            self._read(newer, model)
            if version != BEING_WRITTEN and stamps[newer] == version:
                return version

    def load(self, model: nn.Module, version: int) -> int:
        """Load exactly `version`. The caller must know that it is stored and will not be overwritten meanwhile."""
        self._read(self._arrays["stamps"].tolist().index(version), model)
        return version

    def versions(self) -> list[int]:
        """Return the version of each copy, negative for one that is empty or being written."""
        return self._arrays["stamps"].tolist()

    def follow(self, copy: int, model: nn.Module, version: int) -> int:
        """Like `refresh`, but load the given copy, which must have been written, even if it is not the newest."""
        stamps = self._arrays["stamps"]
        while version == BEING_WRITTEN or stamps[copy] != version:
            version = int(stamps[copy])
            self._read(copy, model)
        return version

    @torch.no_grad()
    def _read(self, copy: int, model: nn.Module) -> None:
        tensors = _tensors(model)
        _fence()
        if tensors[0].is_cpu or self._device:
            torch._foreach_copy_(tensors, self._views_of(copy, tensors))
        else:
            flat = torch.from_numpy(self._arrays["copies"][copy]).to(tensors[0].device)
            for tensor, values in zip(tensors, _laid_out(flat, tensors), strict=True):
                tensor.copy_(values)
        _fence()

    def _views_of(self, copy: int, tensors: list[Tensor]) -> list[Tensor]:
        if copy not in self._views:
            flat = torch.from_numpy(self._arrays["copies"][copy])
            if self._device:
                flat = torch.zeros_like(flat, device=self._device)
            self._views[copy] = _laid_out(flat, tensors)
        return self._views[copy]


def digest_of(model: nn.Module) -> str:
    """Hash the weights and the normalisers."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(bits_of(tensor).cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def bits_of(tensor: Tensor) -> Tensor:
    """View a tensor's memory as flat integers."""
    return tensor.reshape(-1).view(torch.int32 if tensor.element_size() % 4 == 0 else torch.uint8)


def _fence() -> None:
    """A memory barrier, since ARM may reorder a stamp and the weights. Nothing passes a release, then an acquire."""
    lock = threading.Lock()
    for _ in range(2):
        with lock:
            pass


def _laid_out(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    pieces = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [piece.view_as(tensor) for piece, tensor in zip(pieces, tensors, strict=True)]


def _tensors(model: nn.Module) -> list[Tensor]:
    """List the parameters and buffers. Only their places are remembered, since a module may replace a buffer."""
    if (places := _PLACES.get(model)) is None:
        holders = [holder for module in model.modules() for holder in (module._parameters, module._buffers)]
        places = [(table, name) for table in holders for name in table if table[name] is not None]
        _PLACES[model] = places
    return [holder[name] for holder, name in places]
