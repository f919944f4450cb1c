"""Asking the controller about jobs no more often than a shared one can bear."""

from __future__ import annotations

import time
from dataclasses import dataclass

from relit.backends.slurm import commands
from relit.backends.slurm.parsing import Status

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0


@dataclass
class _Seen:
    first_at: float
    at: float = float("-inf")
    status: Status | None = None
    failure: str | None = None


class Watch:
    """Both ways of asking raise OSError while the controller does not answer."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def fresh(self, job_id: str, newer_than_s: float = 0.2) -> Status:
        seen = self._seen.setdefault(job_id, _Seen(time.monotonic()))
        if time.monotonic() - seen.at > newer_than_s:
            try:
                seen.status, seen.failure = commands.status(job_id), None
            except OSError as error:
                seen.failure = str(error)
            seen.at = time.monotonic()
        if seen.failure or seen.status is None:
            raise OSError(seen.failure)
        return seen.status

    def paced(self, job_id: str) -> Status:
        """Less often the longer the job has waited. Its start is seen in its folder, without any delay."""
        seen = self._seen.get(job_id)
        waited_s = seen.at - seen.first_at if seen else 0.0
        return self.fresh(job_id, min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, waited_s / 2)))

    def was_waiting(self, job_id: str) -> bool:
        seen = self._seen.get(job_id)
        return bool(seen and seen.status and seen.status.waiting)
