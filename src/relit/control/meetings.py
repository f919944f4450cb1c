"""Barriers that a fault can break.

Ranks meet before they form a process group. Either all are admitted or none is, so no rank is left
connecting to a peer that has given up.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from relit.control.model import Admit


@dataclass
class _Meeting:
    #: Each waiting rank's attempt.
    waiting: dict[int, str] = field(default_factory=dict)
    value: Any = None


class Meetings:
    def __init__(self) -> None:
        self._open: dict[str, _Meeting] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def arrive(self, key: str, size: int, rank: int, attempt: str, value: Any) -> list[Admit]:
        meeting = self._open.setdefault(key, _Meeting())
        meeting.waiting[rank] = attempt
        if value is not None:
            meeting.value = value
        if len(meeting.waiting) < size:
            return []
        del self._open[key]
        return [Admit(sorted(meeting.waiting), key, meeting.value)]

    def turn_away(self, attempt: str, reason: str, only_key: str | None = None) -> list[Admit]:
        refusals = []
        for key, meeting in list(self._open.items()):
            ranks = [rank for rank, owner in meeting.waiting.items() if owner == attempt]
            if ranks and only_key in (None, key):
                refusals.append(Admit(ranks, key, refusal=reason))
                for rank in ranks:
                    del meeting.waiting[rank]
                if not meeting.waiting:
                    del self._open[key]
        return refusals
