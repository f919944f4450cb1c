"""Where the blobs of snapshots are kept: in memory while there is room, and then on disk.

Each blob is a file with no name, which ranks open through /proc, so none can be left behind. It is freed
when the last piece lets go of it.
"""

from __future__ import annotations

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

from relit.spec.quantities import parse_bytes
from relit.system import cgroups, files

_HAS_PROC = os.path.isdir("/proc/self/fd")
_MEMORY_SHARE = 4
#: Memory is not used when that would leave less than this share of it free.
_FREE_SHARE = 10


class NoRoom(Exception):
    """Neither memory nor the disk can take a blob."""


class Blob:
    def __init__(self, file: IO[bytes], size: int, *, in_memory: bool) -> None:
        self.descriptor, self.size, self.in_memory = file.fileno(), size, in_memory
        self.filled = False
        #: The snapshot for which some rank is filling it.
        self.claimed_for: object = None
        path = f"/proc/{os.getpid()}/fd/{self.descriptor}" if _HAS_PROC else file.name
        #: A descriptor's number is used again, so whoever opens the path checks the inode.
        self.place = [path, os.fstat(self.descriptor).st_ino]
        weakref.finalize(self, _Freed.files.append, file)


class _Freed:
    files: list[IO[bytes]] = []  # noqa: RUF012


def close_freed() -> None:
    """On another thread, since giving back gigabytes would hold up the heartbeats."""

    def close() -> None:
        for file in freed:
            file.close()

    freed = [_Freed.files.pop() for _ in range(len(_Freed.files))]
    if freed:
        threading.Thread(target=close, name="relit-free", daemon=True).start()


class Room:
    def __init__(self, folder: str | None, environment: Callable[[], Mapping[str, str]]) -> None:
        self.blobs: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._folder = folder
        self._environment = environment

    def take(self, sizes: Mapping[str, int]) -> dict[str, Blob]:
        """These blobs, with an empty file for each that is new."""
        files.allow_many_open()
        taken: dict[str, Blob] = {}
        spare_bytes = None
        for name, size in sizes.items():
            blob = self.blobs.get(name)
            if blob is None:
                spare_bytes = self._spare_memory_bytes() if spare_bytes is None else spare_bytes
                blob = self.blobs[name] = self._new(size, in_memory=size <= spare_bytes)
                spare_bytes -= size * blob.in_memory
            taken[name] = blob
        return taken

    def held_bytes(self, *, in_memory: bool) -> int:
        return sum(blob.size for blob in self.blobs.values() if blob.in_memory == in_memory)

    def _new(self, size: int, *, in_memory: bool) -> Blob:
        folder = self._environment().get("RELIT_SNAPSHOT_DIR") or self._folder
        on_disk = tempfile.TemporaryFile if _HAS_PROC else tempfile.NamedTemporaryFile
        try:
            file: IO[bytes] = (
                open(os.memfd_create("relit-snapshot"), "r+b", 0)  # noqa: SIM115 - the blob closes it
                if in_memory
                else on_disk(dir=folder)
            )
            blob = Blob(file, size, in_memory=in_memory)
            os.ftruncate(blob.descriptor, size)
        except OSError as error:
            raise NoRoom(str(error)) from None
        return blob

    def _spare_memory_bytes(self) -> int:
        if not (_HAS_PROC and hasattr(os, "memfd_create")):
            return 0
        report = Path("/proc/meminfo").read_text()
        kib = {name: int(value) for name, value in re.findall(r"^(Mem\w+): +(\d+)", report, re.MULTILINE)}
        total = kib["MemTotal"] << 10
        if given := self._environment().get("RELIT_SNAPSHOT_MEMORY"):
            budget = 0 if given == "0" else parse_bytes("RELIT_SNAPSHOT_MEMORY", given)
        else:
            budget = min(total, cgroups.memory_limit_bytes() or total) // _MEMORY_SHARE
        free = (kib.get("MemAvailable", kib["MemFree"]) << 10) - total // _FREE_SHARE
        return min(budget - self.held_bytes(in_memory=True), free)
