"""Handing trials to gangs, on the thread that called `sweep`.

Gangs that each hold a part of their workers could wait for each other for ever. Three rules prevent that:
workers are asked for one gang at a time; a gang that is not up yet gives way to one that must replace a
worker; and if all gangs are short, the one that has least to lose gives way to the rest.
"""

from __future__ import annotations

import collections
import contextlib
import queue
import time
from collections.abc import Callable

from relit.faults.errors import LaunchError
from relit.gang.calls import Cancelled
from relit.policies.sweep.board import Board
from relit.policies.sweep.lane import Closed, Free, Lane
from relit.policies.sweep.trial import Supply, Trial
from relit.spec.notices import notice

#: How long a gang lacks workers before a gang that is not up yet gives way, and before one that is up does.
NEWCOMER_YIELDS_S, GANG_YIELDS_S = 2.0, 120.0
_TICK_S = 0.05
#: How many gangs one trial may lose before that is its error.
_GANGS_FOR_A_TRIAL = 3

NewLane = Callable[["queue.SimpleQueue[Free | Closed]"], Lane]


class Scheduler:
    def __init__(self, supply: Supply, new_lane: NewLane, parallel: int, board: Board) -> None:
        self._supply, self._new_lane, self._parallel, self._board = supply, new_lane, parallel, board
        self._events: queue.SimpleQueue[Free | Closed] = queue.SimpleQueue()
        self._lanes: list[Lane] = []
        #: Trials whose gang was lost, and how often that has happened to each.
        self._returned: collections.deque[Trial] = collections.deque()
        self._losses: collections.Counter[Trial] = collections.Counter()
        self._stalled_since: dict[Lane, float] = {}
        self._any_was_up = False
        self._is_full = False

    def run(self) -> None:
        try:
            while self._lanes or self._left:
                self._make_room()
                self._launch()
                with contextlib.suppress(queue.Empty):
                    self._handle(self._events.get(timeout=_TICK_S))
        finally:
            self._stop()

    @property
    def _left(self) -> int:
        return len(self._returned) + self._supply.left

    def _launch(self) -> None:
        coming = [lane for lane in self._lanes if not lane.is_up]
        wanted = len(coming) < self._left and len(self._lanes) < self._parallel
        may_ask = not (self._is_full or self._stalled_since) and all(lane.has_workers for lane in coming)
        if wanted and (may_ask or not self._lanes):
            self._lanes.append(self._new_lane(self._events))

    def _make_room(self) -> None:
        now = time.monotonic()
        stalled = self._stalled_since = {
            lane: self._stalled_since.get(lane, now) for lane in self._lanes if lane.is_stalled
        }
        is_needed = any(now - since > NEWCOMER_YIELDS_S for since in stalled.values())
        for lane in self._lanes:
            if lane.stopped or (not lane.is_up and (not self._left or (is_needed and not lane.has_workers))):
                lane.stop()
        holding = [lane for lane in stalled if lane.workers_held]
        if len(stalled) == len(self._lanes) > 1 and holding and now - max(stalled.values()) > GANG_YIELDS_S:
            latest = max(holding, key=lambda lane: lane.began_at)
            notice(f"All gangs are waiting for workers, so {latest.name} gives up those that it has.")
            self._is_full = True
            stalled.clear()
            latest.stop()

    def _handle(self, event: Free | Closed) -> None:
        lane = event.lane
        trial, lane.trial = lane.trial, None
        if isinstance(event, Closed):
            self._lanes.remove(lane)
            return self._after_close(lane, trial, event.error)
        lane.is_up = self._any_was_up = True
        if trial:
            self._finish(trial)
        if self._left and not lane.stopped:
            lane.give(trial := self._take())
            self._board.started(trial, lane.name)
        else:
            lane.stop()

    def _after_close(self, lane: Lane, trial: Trial | None, error: BaseException | None) -> None:
        failure = error if isinstance(error, Exception) else LaunchError(f"The gang {lane.name} has ended.")
        if trial:
            self._losses[trial] += 1
            if self._losses[trial] < _GANGS_FOR_A_TRIAL:
                self._returned.append(trial)
                self._board.returned(trial)
            else:
                self._finish(trial, failure)
        if lane.stopped:
            return
        self._is_full = True
        if self._lanes or lane.is_up:
            notice(f"The sweep goes on without the gang {lane.name}. {type(failure).__name__}: {failure}")
        elif not self._any_was_up:
            raise failure
        else:
            notice(f"The sweep has no gang left. {type(failure).__name__}: {failure}")
            while self._left:
                self._finish(self._take(), failure)

    def _take(self) -> Trial:
        return self._returned.popleft() if self._returned else self._supply.take()

    def _finish(self, trial: Trial, error: Exception | None = None) -> None:
        trial.error = error or trial.error
        self._supply.finish(trial)
        self._board.finished(trial)

    def _stop(self) -> None:
        """After Ctrl-C or an error. A trial that ends in time is kept. A second Ctrl-C leaves at once."""
        while any(lane.thread.is_alive() for lane in self._lanes) or not self._events.empty():
            for lane in self._lanes:
                lane.stop()
            with contextlib.suppress(queue.Empty):
                self._handle(self._events.get(timeout=_TICK_S))
        while self._returned:
            self._finish(self._returned.popleft(), Cancelled("The sweep was stopped."))
