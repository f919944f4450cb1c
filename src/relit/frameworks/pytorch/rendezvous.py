"""A new store for every default process group.

Rank 0 opens it on a new port and brings that to a meeting of all ranks. So nothing that an earlier group
left is ever read, and a rank that waits for a failed peer waits where relit can release it.
"""

from __future__ import annotations

import datetime
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from relit.frameworks.base import WORLD, RankServices
from relit.frameworks.pytorch import private


class Rendezvous:
    def __init__(self, rank: RankServices) -> None:
        #: Whether the ranks have just met, so that the group that follows need not meet again.
        self.met = False
        self._rank = rank
        #: Kept until the next meeting, since slower ranks may still be reading from it.
        self._store: Any = None
        for scheme in ("env", "tcp"):
            private.wrap_rendezvous(scheme, self._wrap)

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        pid = os.getpid()

        def handler(url: str, timeout: datetime.timedelta | None = None, **options: Any) -> Iterator[Any]:
            timeout = timeout or datetime.timedelta(minutes=30)
            query = dict(parse_qsl(urlparse(url).query))
            rank = int(query.get("rank", os.environ.get("RANK", -1)))
            size = int(query.get("world_size", os.environ.get("WORLD_SIZE", -1)))
            if (rank, size, pid) != (self._rank.place.rank, self._rank.place.world_size, os.getpid()):
                # The code is forming some group of its own.
                yield from original(url, timeout=timeout, **options)
            else:
                yield self._new_store(rank, size, timeout), rank, size

        return handler

    def _new_store(self, rank: int, size: int, timeout: datetime.timedelta) -> Any:
        if rank == 0:
            address = self._rank.place.address
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            # TCPStore would listen on every interface if it made its own socket.
            listener = socket.create_server((address, 0), family=family, backlog=4096)
            port = listener.getsockname()[1]
            store = TCPStore(
                address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            self._rank.meet(WORLD, size, timeout.total_seconds(), [address, port])
        else:
            address, port = self._rank.meet(WORLD, size, timeout.total_seconds())
            store = TCPStore(address, port, size, False, timeout, wait_for_workers=False)
        self._store, self.met = store, True
        return store
