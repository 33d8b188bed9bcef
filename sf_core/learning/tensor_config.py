"""Settings as tensors, so that a compiled update takes them as inputs and a new value needs no new compilation."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch

Section = TypeVar("Section")


class TensorConfig(Generic[Section]):
    """Holds `section`, a copy of a section of the config in which each float is a scalar tensor on `device`."""

    def __init__(self, section: Any, device: torch.device) -> None:
        self._values = {
            each.name: getattr(section, each.name) for each in dataclasses.fields(section) if each.type is float
        }
        self._tensor = torch.zeros(len(self._values), device=device)
        self.section: Section = copy.copy(section)
        vars(self.section).update(zip(self._values, self._tensor.unbind(), strict=True))
        self._upload()

    def update(self, values: Mapping[str, object]) -> None:
        """Set the floats that are among `values`, in place."""
        changed = {name: values[name] for name, old in self._values.items() if values.get(name, old) != old}
        if changed:
            self._values |= changed
            self._upload()

    def _upload(self) -> None:
        self._tensor.copy_(torch.tensor(list(self._values.values()), dtype=torch.float32), non_blocking=True)
