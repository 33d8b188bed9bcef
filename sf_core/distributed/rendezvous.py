"""How ranks find each other and exchange values before training, through torchrun's store. Every wait times out."""

import contextlib
import json
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from sf_core.errors import RankLost, RunError, UsageError
from sf_core.processes.machine import Rank
from sf_core.settings.loading import Earlier, find_earlier

if TYPE_CHECKING:
    from torch.distributed import Store

POLL_SECONDS = 0.02
LINGERING_SECONDS = 0.5  # The others get this long to read the last of a store that ends with this process.
SIOCGIFADDR = 0x8915  # This comes from Linux's sockios.h.


@dataclass(frozen=True)
class StoreAddress:
    """The address of the key-value store that the ranks share, and the key prefix of this attempt at the job.

    The prefix is needed because the store, with the keys of earlier attempts, outlives a restart.
    """

    rank: Rank
    timeout: float
    attempt: str = ""

    def connect(self, as_host: bool = False) -> "Store":
        """Connect to the store, or start it with `as_host`, and return a view of this attempt's keys."""
        from torch.distributed import PrefixStore, TCPStore

        patience = timedelta(seconds=self.timeout)
        store = TCPStore(*self.rank.address, None, as_host, patience, wait_for_workers=False, multi_tenant=True)
        return PrefixStore(f"sample-forge/{self.attempt}", store)

    def barrier(self, store: "Store", topic: str, answer: str = "") -> Iterator[str]:
        """Publish this rank's `answer` under `topic`, and yield status messages until every rank has published one."""
        store.set(f"{topic}/{self.rank.index}", answer)
        deadline = time.monotonic() + self.timeout
        absent = list(range(self.rank.size))
        while absent := [index for index in absent if not store.check([f"{topic}/{index}"])]:
            yield self.pause(store, deadline, absent)

    def pause(self, store: "Store", deadline: float, absent: list[int]) -> str:
        """Sleep for one poll, and return a message that names the `absent` ranks.

        Raise if another rank has reported a failure, or `deadline` has passed.
        """
        if store.check(["failure"]):
            is_usage, message = json.loads(store.get("failure"))
            raise (UsageError if is_usage else RankLost)(message)
        who = f"rank{'s' if len(absent) > 1 else ''} {', '.join(map(str, absent))}"
        if time.monotonic() > deadline:
            raise RunError(f"Gave up on {who} after {self.timeout:g} s. If start-up is slow, raise --rank_timeout_sec.")
        time.sleep(POLL_SECONDS)
        return f"waiting for {who}"

    def interface(self) -> str | None:
        """Find the network interface that reaches the store, or None.

        By default, Gloo chooses by the host's name, which often resolves to loopback.
        """
        with contextlib.suppress(OSError, ImportError), socket.socket(type=socket.SOCK_DGRAM) as trial:
            import fcntl

            trial.connect(self.rank.address)  # This finds the route, and sends nothing.
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):
                    address = fcntl.ioctl(trial, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                    if socket.inet_ntoa(address) == trial.getsockname()[0]:
                        return name
        return None


class Rendezvous:
    """Connects several ranks at start-up, and exchanges values between them.

    They make two exchanges: `share_earlier` before the settings are resolved, and `sync.agree` once the job is known.
    `interrupt` is called during each wait, and may raise.
    """

    def __init__(self, rank: Rank, timeout: float, interrupt: Callable[[], None]) -> None:
        self.rank = rank
        self.store_address = StoreAddress(rank, timeout)
        self._interrupt = interrupt
        self._topics = 0
        with self._reaching_the_store():
            self._root_store = self.store_address.connect(rank.hosts_store)
            attempt = self._announce_attempt() if rank.is_main else self._join_attempt()
            self.store_address = StoreAddress(rank, timeout, attempt)
            self._store = self.store_address.connect()

    def share_earlier(self, flags: Mapping[str, Any]) -> Earlier:
        """Return the run that rank 0 builds on, since no other rank has its folder.

        This also counts the ranks on this machine. A launcher may set LOCAL_RANK without LOCAL_WORLD_SIZE.
        """
        host = socket.gethostname()
        earlier = find_earlier(flags) if self.rank.is_main else None
        everyone = self.exchange({"earlier": earlier, "host": host, "local_index": self.rank.local_index})
        highest = max(each["local_index"] for each in everyone if each["host"] == host)
        self.rank = replace(self.rank, local_size=max(self.rank.local_size, highest + 1))
        return Earlier(*everyone[0]["earlier"])

    def exchange(self, value: Any) -> list[Any]:
        """Gather a JSON-serialisable value from every rank, in rank order.

        All ranks must call it in the same sequence.
        """
        self._topics += 1
        with self._reaching_the_store():
            try:
                for _ in self.store_address.barrier(self._store, str(self._topics), json.dumps(value)):
                    self._interrupt()
            finally:
                self._interrupt()  # The signal that stopped another rank has most likely come here too.
            return [json.loads(self._store.get(f"{self._topics}/{index}")) for index in range(self.rank.size)]

    @contextlib.contextmanager
    def broadcasting_failure(self) -> Iterator[None]:
        """Publish any exception in the store, so that ranks waiting for this one fail at once, with the reason."""
        try:
            yield
        except BaseException as error:
            reason = f"On rank {self.rank.index}: {str(error) or 'It was stopped.'}"
            with contextlib.suppress(RuntimeError):
                self._store.compare_set("failure", "", json.dumps([isinstance(error, UsageError), reason]))
            raise
        finally:
            if self.rank.hosts_store:
                time.sleep(LINGERING_SECONDS)

    def _announce_attempt(self) -> str:
        """On rank 0, draw an id for this attempt and send it to each rank that asks.

        Each rank asks with a random token, so it cannot read the answer from an earlier attempt.
        """
        attempt = secrets.token_hex(8)
        deadline = time.monotonic() + self.store_address.timeout
        absent = list(range(1, self.rank.size))
        while absent := [index for index in absent if not self._root_store.check([f"{attempt}/came/{index}"])]:
            for request in (f"knock/{index}" for index in absent):
                if self._root_store.check([request]):
                    self._root_store.set(f"answer/{self._root_store.get(request).decode()}", attempt)
            self.store_address.pause(self._root_store, deadline, absent)
            self._interrupt()
        return attempt

    def _join_attempt(self) -> str:
        """Ask rank 0 for this attempt's id, and confirm that it arrived."""
        token = secrets.token_hex(8)
        deadline = time.monotonic() + self.store_address.timeout
        self._root_store.set(f"knock/{self.rank.index}", token)
        while not self._root_store.check([f"answer/{token}"]):
            self.store_address.pause(self._root_store, deadline, [0])
            self._interrupt()
        attempt = self._root_store.get(f"answer/{token}").decode()
        self._root_store.set(f"{attempt}/came/{self.rank.index}", "")
        return attempt

    @contextlib.contextmanager
    def _reaching_the_store(self) -> Iterator[None]:
        from torch.distributed import DistError

        try:
            yield
        except DistError as error:
            host, port = self.rank.address
            raise RunError(f"Cannot reach the first node at {host}:{port}. See its own output.") from error
