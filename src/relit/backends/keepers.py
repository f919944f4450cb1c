"""What a back end adds so that a client can run on it, detached.

One whose hosts see the user's files starts a keeper in a folder that both can reach. Any other gives the
client a gang of its own, with one small worker, and says only what that worker needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Keepers(Protocol):
    """Its methods raise OSError or LaunchError."""

    def home(self) -> Path:
        """Where the runs' folders are."""

    def start(self, name: str, folder: Path, command: list[str], memory_bytes: int | None) -> str:
        """Run the command with this program's variables, and return an id for it."""

    def state(self, keeper: str) -> tuple[str, str | None]:
        """One of "pending", "running" and "gone", and the scheduler's reason."""

    def cancel(self, keeper: str) -> None: ...


@dataclass(frozen=True)
class Hosting:
    #: Pure-Python packages that the back end's client needs, and the worker's image may lack.
    packages: tuple[str, ...]
    #: What to change in the back end's options for a client that is inside the cluster.
    options: Mapping[str, Any]
    #: A function, as "module:name", that raises LaunchError there if that client could not start gangs.
    check: str | None = None
