"""The pretend device below PyTorch's dispatcher, where every operator passes, those of the backward pass included."""

import contextlib
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from pretend_cuda.cells import FUSED_CELLS

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The host needs these operators' values, or their results' shapes.
READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
UNSET = object()


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def gpu_of(tensor):
    return getattr(storage_of(tensor), "gpu", None)


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


@contextlib.contextmanager
def on_the_host():
    """Plain PyTorch, which sees no labels."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
        yield


class Driver:
    def __init__(self, gpus):
        self.calls, self.waits, self.shapes = Counter(), [], []
        self.gpus, self.current, self.graph = gpus, 0, None
        self.target = UNSET  # the device that the running function was asked for
        self.ambient = None  # that of its arguments, for the tensors that it makes on the way
        self._uploads, self._downloads = [], []

    def reset_counts(self):
        self.calls, self.waits, self.shapes = Counter(), [], []

    def index_of(self, device):
        device = torch.device(device)
        index = None if device.type != "cuda" else self.current if device.index is None else device.index
        if index is not None and index >= self.gpus:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    @contextlib.contextmanager
    def making_current(self, device):
        before, self.current = self.current, self.index_of(device)
        try:
            yield
        finally:
            self.current = before

    def wait(self, reason):
        if self.graph:
            raise RuntimeError(f"CUDA error: {reason} is not permitted when a stream is capturing")
        self.waits.append(reason)
        uploads, downloads, self._uploads, self._downloads = self._uploads, self._downloads, [], []
        with on_the_host():
            for source, sent in uploads:
                assert torch.allclose(source, sent, 0, 0, equal_nan=True), "Pinned memory changed during its upload."
            for destination, values in downloads:
                destination.copy_(values)

    def transfer(self, destination, source, non_blocking=False):
        """Between the host and a GPU."""
        is_upload = gpu_of(source) is None
        pinned = getattr(storage_of(source if is_upload else destination), "pinned", False)
        if self.graph or not non_blocking or not (pinned or is_upload):
            self.wait("a blocking copy")
        elif is_upload and pinned:
            self._uploads.append((source, source.clone()))
        elif pinned:
            self._downloads.append((destination, source.clone()))
            return destination.fill_(torch.nan if destination.is_floating_point() else 1)
        return destination.copy_(source)


class Operators(TorchDispatchMode):
    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # guarding against the compiler would import it, for seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op, args, kwargs):
        driver, name = self.driver, op.overloadpacket.__name__
        tensors = list(tensors_in(*args, *kwargs.values()))
        gpus = {gpu_of(tensor) for tensor in tensors} - {None}
        gpu = driver.target if driver.target is not UNSET else min(gpus, default=None if tensors else driver.ambient)
        if gpu is None and not gpus:
            return op(*args, **kwargs)
        if name == "copy_" and None in map(gpu_of, tensors):
            driver.calls["transfer"] += 1
            return driver.transfer(*args, **kwargs)
        if name != "copy_" and driver.target is UNSET:
            self._check(op, name, tensors, gpus)
        if name in READS or (name == "index" and any(each.dtype is torch.bool for each in tensors[1:])):
            driver.wait(name)

        function = FUSED_CELLS.get(op, op)
        if driver.graph:
            driver.graph.keep_what_changes(op, args)
        result = function(*args, **kwargs)
        given = {id(storage_of(tensor)) for tensor in tensors}
        made = [tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in given]
        for tensor in made:
            storage_of(tensor).gpu = gpu
        if (made or op._schema.is_mutable) and torch.Tag.inplace_view not in op.tags and name not in ALLOCATIONS:
            driver.calls[name] += 1
            driver.shapes.append((name, [tuple(tensor.shape) for tensor in tensors]))
            if driver.graph:
                driver.graph.record(function, args, kwargs, result if made else None)
        return result

    def _check(self, op, name, tensors, gpus):
        on_host = [tensor for tensor in tensors if gpu_of(tensor) is None]
        writes_to_host = op._schema.is_mutable and gpu_of(tensors[0]) is None
        if name in INDEXING and gpu_of(tensors[0]) is not None and any(tensor.dim() for tensor in on_host):
            self.driver.wait("an index on the host")
        elif len(gpus) > 1 or writes_to_host or any(tensor.dim() for tensor in on_host):
            places = [str(tensor.device) for tensor in tensors]
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {places}")


class Graph:
    def __init__(self, driver):
        self._driver, self._operations, self._before = driver, [], {}

    @contextlib.contextmanager
    def capturing(self):
        self._driver.wait("synchronize")
        self._driver.calls["capture"] += 1
        self._driver.graph = self
        try:
            yield
        finally:
            self._driver.graph = None
            with on_the_host():
                for storage, contents in self._before.values():
                    storage.copy_(contents)

    def keep_what_changes(self, op, args):
        """The operators have to run, to give shapes, so their effects are undone afterwards."""
        written = [value for value, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]
        for storage in map(storage_of, tensors_in(*written)):
            if id(storage) not in self._before:
                self._before[id(storage)] = storage, storage.clone()

    def record(self, function, args, kwargs, result):
        def fixed(tensor):  # a number on the host becomes part of the graph
            return tensor.clone() if gpu_of(tensor) is None else tensor.detach()

        self._operations.append((function, *tree_map_only(torch.Tensor, fixed, (args, kwargs, result))))

    def replay(self):
        self._driver.calls["graph"] += 1
        with on_the_host(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self._operations:
                for kept, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=False):
                    kept.copy_(new)
