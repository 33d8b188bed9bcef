"""A pretend CUDA, so that the code for GPUs runs, with real numbers, where there is none.

A pretend GPU tensor is a CPU tensor whose storage is labelled with a GPU's index. As on a real GPU:

- mixing devices in an operation, or reading a GPU tensor as an array, raises;
- an asynchronous download holds NaN until the host has waited, and an upload's pinned source may not change until then;
- a graph's capture changes nothing and may not wait, and its replay runs no Python.

It counts operator calls and waits. It has none of CUDA's kernels, and knows nothing of speed or the order of streams.
"""

import contextlib
import functools
import types
from unittest import mock

import torch

from pretend_cuda.driver import Driver, Graph, Operators, gpu_of
from pretend_cuda.tensors import Functions, Generator, tensor_attributes


class Stream:
    def __init__(self, driver, device=None):
        self.synchronize = functools.partial(driver.wait, "synchronize")

    def wait_stream(self, other):
        pass


def on_cpu(function):
    """For autocast, which goes by the kind of device."""
    return lambda kind="cuda", *rest, **named: function(kind.replace("cuda", "cpu"), *rest, **named)


def grouped_by_label(group):
    def relabelled(*arguments, **named):
        return {(own[0][0][0].device, dtype): own for (_, dtype), own in group(*arguments, **named).items()}

    return relabelled


@contextlib.contextmanager
def pretending(gpus=2, capability=(9, 0)):
    """Yields the `Driver`, which has the counts."""
    driver, join = Driver(gpus), torch.distributed.init_process_group
    grouping = torch.utils._foreach_utils
    replacements = {
        torch.Tensor: tensor_attributes(driver),
        torch: {
            "Generator": Generator,
            **{
                name: on_cpu(getattr(torch, name)) for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype")
            },
        },
        torch.cuda: {
            "is_available": lambda: True,
            "device_count": lambda: gpus,
            "get_device_name": lambda device=None: "pretend GPU",
            "get_device_capability": lambda device=None: capability,
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=f"GPU-{driver.index_of(device)}"),
            "is_current_stream_capturing": lambda: driver.graph is not None,
            "device": driver.making_current,
            "Stream": functools.partial(Stream, driver),
            "current_stream": functools.partial(Stream, driver),
            "stream": contextlib.nullcontext,
            "CUDAGraph": functools.partial(Graph, driver),
            "graph": lambda graph, stream: graph.capturing(),
        },
        torch.distributed: {"init_process_group": lambda backend, **named: join("gloo", **named)},
        torch.optim.Optimizer: {
            "_group_tensors_by_device_and_dtype": staticmethod(
                grouped_by_label(grouping._group_tensors_by_device_and_dtype)
            )
        },
    }
    with contextlib.ExitStack() as stack:
        for owner, attributes in replacements.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        stack.enter_context(Operators(driver))
        stack.enter_context(Functions(driver))
        yield driver


__all__ = ["gpu_of", "pretending"]
