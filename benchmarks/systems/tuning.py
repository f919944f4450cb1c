"""Recovery as an expert would write it by hand, for the actors and the floor. It uses none of relit.

The private torch names here are safe because requirements.txt pins torch.
"""

from __future__ import annotations

import gc
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from benchmarks import workload
from benchmarks.journal import Sample
from benchmarks.systems.schedule import DEADLINE_S

# What a driver puts in place of the answer of a rank whose process died.
DIED = "sigkill"


def import_torch() -> None:
    """Do every slow import now, with the collector off, and hide the result from later collections."""
    gc.disable()
    import torch
    import torch._dynamo

    # Imported after an init, its default arguments would hold that group, and its sockets, for ever.
    import torch.distributed.nn.functional

    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def hold_groups() -> list[object]:
    """Keep each new group in the list returned: if DDP drops the last reference, gloo can deadlock."""
    import torch.distributed as dist

    held: list[object] = []
    init_process_group = dist.init_process_group

    def init_and_hold(*args: Any, **kwargs: Any) -> None:
        init_process_group(*args, **kwargs)
        held.append(dist.group.WORLD)

    dist.init_process_group = init_and_hold
    return held


class TunedRank:
    """A rank that releases its blocked peers after a fault, and is then ready for another call."""

    def __init__(self, rank: int, world_size: int) -> None:
        import_torch()
        self._rank = rank
        self._world_size = world_size
        self._groups = hold_groups()
        self._store: Any = None

    def serve_store(self) -> int:
        """Start the one store that all inits share. Rank 0 does, so the driver never imports torch."""
        listener = socket.create_server(("127.0.0.1", 0))  # torch's own would listen on every interface
        port = listener.getsockname()[1]
        self._open_store(port, is_master=True, master_listen_fd=listener.detach())
        return port

    def train(self, port: int, attempt: int, sample: Sample, fault: str | None) -> str | None:
        import torch.distributed as dist

        if self._store is None:
            self._open_store(port, is_master=False)
        meeting = (dist.PrefixStore(str(attempt), self._store), self._rank, self._world_size)
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        handlers["env"] = lambda url, **options: iter([meeting])
        excepthook = sys.excepthook
        outcome = None
        try:
            workload.train(sample, fault)
        except RuntimeError as error:
            outcome = "oom" if "can't allocate memory" in str(error) else f"error: {error}"
            traceback.clear_frames(error.__traceback__)
        # The model goes first and then the group, whose closing sockets make the blocked peers raise.
        gc.collect()
        self._groups.clear()
        sys.excepthook = excepthook  # each init wraps it
        dist.distributed_c10d._world.group_count = 0
        return outcome

    def nothing(self) -> None:
        workload.nothing()

    def take(self, array: Any) -> None:
        workload.take(array)

    def give(self) -> Any:
        return workload.give()

    def _open_store(self, port: int, **options: Any) -> None:
        import torch.distributed as dist

        self._store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=DEADLINE_S), **options)


class TunedDriver:
    """The driver's half: a new store prefix for each attempt, and the root cause among the answers.

    `call_all(*args)` runs `TunedRank.train` on every rank, and replaces those that die.
    """

    def __init__(self, port: int, call_all: Callable[..., Sequence[str | None]]) -> None:
        self._port = port
        self._call_all = call_all
        self._attempt = 0

    def train(self, sample: Sample, fault: str | None = None) -> str | None:
        self._attempt += 1
        outcomes = self._call_all(self._port, self._attempt, sample, fault)
        if outcomes.count(DIED) > 1:
            raise RuntimeError(f"ranks that were not killed have been replaced: {outcomes}")
        causes = [outcome for outcome in outcomes if outcome in workload.FAULTS]
        return next(filter(None, [*causes, *outcomes]), None)
