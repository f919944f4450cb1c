"""How the ranks come to snapshot, save or stop at the same commit without waiting for each other.

One commit starts a vote and the next acts on it. Everything that decides when the next vote is held
comes out of the last one, so all ranks hold it at the same commit.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

#: Quick steps share a vote, so that there is one about this often...
_PERIOD_US = 30_000
#: ...but never fewer than one in so many commits, and fewer only gradually: steps may turn slow.
_WIDEST = 16
_COMMITS_TO_WIDEN = 64
#: Beside a step this slow the wait for a vote is nothing, and another step may outlast the grace period.
_SLOW_STEP_US = 1_000_000


class Ballot(NamedTuple):
    """One rank's view. The verdict is the maximum of each field."""

    stop: int = 0
    path_taken: int = 0
    snapshot_too_soon: int = 0
    save_due: int = 0
    writing: int = 0
    #: How long a snapshot and a checkpoint together last took.
    saving_us: int = 0
    step_us: int = 0


class Votes:
    def __init__(self, start_maximum: Callable[[list[int]], Callable[[], list[int]]], alone: bool) -> None:
        self._start_maximum = start_maximum
        self._alone = alone
        self._at_once = alone
        self._pending: Callable[[], list[int]] | None = None
        self._commits = 0
        self._spacing = 1
        self._last_commit = 0
        self._last_time = time.monotonic()

    def verdict(self, ballot: Callable[[], Ballot]) -> Ballot | None:
        """Call first in each commit. None when no vote falls due."""
        self._commits += 1
        if self._at_once:
            self._start(ballot())
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        verdict = Ballot(*pending())
        self._at_once = self._alone or verdict.step_us >= _SLOW_STEP_US
        widest = min(_WIDEST, 1 + self._commits // _COMMITS_TO_WIDEN)
        self._spacing = max(1, min(widest, _PERIOD_US // max(1, verdict.step_us)))
        return verdict

    def cast(self, ballot: Callable[[], Ballot]) -> None:
        """Call last in each commit."""
        if not self._at_once and self._commits - self._last_commit >= self._spacing:
            self._start(ballot())

    def _start(self, ballot: Ballot) -> None:
        now = time.monotonic()
        # The time before the first commit is start-up, not a step.
        step_s = (now - self._last_time) / (self._commits - self._last_commit) if self._last_commit else 0
        self._last_commit, self._last_time = self._commits, now
        values = list(ballot._replace(step_us=int(step_s * 1e6)))
        self._pending = (lambda: values) if self._alone else self._start_maximum(values)
