"""The pretend device as Python sees it: a tensor's device, moving it, and making one there."""

import torch
from torch.overrides import TorchFunctionMode

from pretend_cuda.cells import FUSED_CELLS
from pretend_cuda.driver import UNSET, gpu_of, storage_of, tensors_in

Base = torch._C.TensorBase


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.kind = torch.device(device).type
        return generator


def plainly(function, *arguments, **named):
    with torch._C.DisableTorchFunction():
        return function(*arguments, **named)


def tensor_attributes(driver):
    def device(self):
        return plainly(Base.device.__get__, self) if gpu_of(self) is None else torch.device("cuda", gpu_of(self))

    def to(self, *arguments, copy=False, **named):
        place, dtype, non_blocking, layout = plainly(torch._C._nn._parse_to, *arguments, **named)
        if place is None or (gpu := driver.index_of(place)) == gpu_of(self):
            place = None if place is None or place.type == "cuda" else place
            return Base.to(self, device=place, dtype=dtype, copy=copy, memory_format=layout)
        before, driver.target = driver.target, gpu
        try:
            moved = plainly(torch.empty_like, self, dtype=dtype, memory_format=layout)
        finally:
            driver.target = before
        return plainly(Base.copy_, moved, self, non_blocking)

    def numpy(self, force=False):
        if gpu_of(self) is not None and not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return Base.numpy(self.cpu(), force=force)

    return {
        "device": property(device),
        "is_cuda": property(lambda self: gpu_of(self) is not None),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "to": to,
        "cpu": lambda self: self.to("cpu"),
        "numpy": numpy,
        "tolist": lambda self: Base.tolist(self.detach().cpu()),
    }


class Functions(TorchFunctionMode):
    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def __torch_function__(self, function, types, args=(), kwargs=None):
        driver, kwargs, name = self.driver, dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "_parse_to", "to"):
            return function(*args, **kwargs)
        if function in FUSED_CELLS:
            assert not torch.is_autocast_enabled("cuda"), "CUDA's autocast would round this cell's state."
        if generator := kwargs.get("generator"):
            made_on = args[0].device if isinstance(args[0], torch.Tensor) else kwargs.get("device") or "cpu"
            kind = torch.device(made_on).type
            assert getattr(generator, "kind", "cpu") == kind, f"Expected a {kind} generator."

        pinned, place, target = kwargs.pop("pin_memory", False), kwargs.get("device"), UNSET
        if place is not None and (target := driver.index_of(place)) is not None:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor") and place is not None:
            requires_grad = kwargs.pop("requires_grad", False)
            moved = function(*args, **kwargs).to(place)
            return moved.requires_grad_() if requires_grad else moved
        before = driver.target, driver.ambient
        driver.target, driver.ambient = target, next(map(gpu_of, tensors_in(*args)), None)
        try:
            result = function(*args, **kwargs)
        finally:
            driver.target, driver.ambient = before
        if pinned:
            storage_of(result).pinned = True
        return result
