"""The learners of the other ranks, reached through torch.distributed: Gloo on the CPU, and NCCL between GPUs."""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from sf_core.errors import RankLost
from sf_core.learning.weights import bits_of
from sf_core.models.ranks import Ranks

POLL = timedelta(seconds=0.1)
GPU_POLL_SECONDS = 5e-5


class DistributedRanks(Ranks):
    """Collective operations on a process group. An exchange raises `RankLost` on a time-out, or once `give_up()`."""

    def __init__(
        self,
        store: distributed.Store,
        index: int,
        size: int,
        device: torch.device,
        timeout: float,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self.index = index
        self.size = size
        self._timeout = timeout
        self._give_up = give_up
        self._abandoned = False
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=index, world_size=size, timeout=timedelta(seconds=timeout)
        )

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        self._in_one_piece(tensors, lambda flat: distributed.all_reduce(flat, async_op=True))

    def exchange(self, value: Any) -> list[Any]:
        """Return every rank's value. It travels as JSON, so no rank can make another run code."""
        encoded = _as_tensor(json.dumps(value).encode())
        lengths = [int(length) for (length,) in self.table([len(encoded)])]
        padded = torch.zeros(max(lengths), dtype=torch.uint8)
        texts = torch.empty(self.size, max(lengths)).byte()
        padded[: len(encoded)] = encoded
        self._carry_out(lambda: distributed.all_gather(list(texts), padded, async_op=True))
        return [json.loads(text[:length].numpy().tobytes()) for text, length in zip(texts, lengths, strict=True)]

    def broadcast(self, data: bytes) -> bytes:
        """Return rank 0's data."""
        length = int(self.table([len(data)])[0][0])
        buffer = torch.empty(length, dtype=torch.uint8) if self.index else _as_tensor(data)
        self._carry_out(lambda: distributed.broadcast(buffer, 0, async_op=True))
        return buffer.numpy().tobytes()

    def align(self, model: nn.Module) -> bool:
        """Take rank 0's weights if any differ, and return whether they did.

        Unlike processors round a step differently, and a layer such as BatchNorm keeps statistics of its own.
        """
        tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        checksum = int(torch.stack([bits_of(tensor).sum() for tensor in tensors]).sum()) % 2**53
        if len({theirs for (theirs,) in self.table([checksum])}) == 1:
            return False
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            self._in_one_piece(alike, lambda flat: distributed.broadcast(flat, 0, async_op=True))
        return True

    def close(self) -> None:
        if not self._abandoned:  # It would wait for an abandoned exchange.
            distributed.destroy_process_group()

    @torch.no_grad()
    def _in_one_piece(self, tensors: Sequence[Tensor], start: Callable[[Tensor], Any]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        self._carry_out(lambda: start(flat), flat.is_cuda)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))

    def _carry_out(self, start: Callable[[], Any], on_gpu: bool = False) -> None:
        """Start an exchange and poll until it ends. The GPU's stream waits only then, so it can save after a loss."""
        deadline = time.monotonic() + self._timeout
        work = None
        self._abandoned = True  # This is undone if the exchange ends.
        while not self._give_up():
            try:
                work = work or start()
                if not on_gpu:
                    with contextlib.suppress(RuntimeError):  # The error only says that the poll is over.
                        work.wait(POLL)
                if work.is_completed():
                    work.wait()
                    self._abandoned = False
                    return
            except RuntimeError as error:
                if time.monotonic() < deadline:
                    raise RankLost("Another rank has died or stopped. Its own output says why.") from error
            if time.monotonic() >= deadline:
                raise RankLost(
                    f"Another rank has not answered for {self._timeout:g} s, so it is stuck or cut off. "
                    "If it was only slow, raise --rank_timeout_sec."
                )
            if on_gpu:  # NCCL takes a wait that times out for a failure
                time.sleep(GPU_POLL_SECONDS)
        raise RankLost("This rank is stopping.")


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
