"""The state of a gang or a detached program, for a person to read."""

from __future__ import annotations

import collections
import time
from typing import Any

from relit.cli.conventions import show, show_table


def gist(state: dict[str, Any]) -> str:
    from relit.spec.quantities import format_seconds

    if state.get("reason"):
        return str(state["reason"])
    if "program" in state:
        if state["started_at"] is None:
            return str(state["program"] or "")
        took = format_seconds((state["ended_at"] or time.time()) - state["started_at"])
        ending = "for" if state["exit_code"] is None else f"exit status {state['exit_code']} after"
        return f"{state['program']}, {ending} {took}"
    if calls := state["calls"]:
        return "; ".join(
            f"{'.'.join(filter(None, (call['name'], call['method'])))} for {format_seconds(call['seconds'])}"
            + f", attempt {call['attempt'] + 1}" * bool(call["attempt"])
            + f", commit {call['commit']}" * (call["commit"] is not None)
            for call in calls
        )
    left_s = state["expires_in_s"]
    return ", ".join(state["callables"]) + ("" if left_s is None else f"; ends in {format_seconds(left_s)}")


def show_status(state: dict[str, Any]) -> None:
    from relit.spec.quantities import format_bytes

    show(f"{state['name']}: {state['state']} ({gist(state)})", bold=True)
    for gang in state.get("gangs", ()):
        show()
        show_status(gang)
    if ranks := state.get("ranks"):
        sizes = {"MEMORY": "resident_bytes", "PEAK": "peak_bytes"}
        sizes.update({"GPU": "device_bytes"} if any(rank["device_bytes"] for rank in ranks) else {})
        rows = (
            [rank[key] for key in ("rank", "worker", "host", "pid", "state")]
            + [rank[key] and format_bytes(rank[key]) for key in sizes.values()]
            for rank in ranks
        )
        show_table(("RANK", "WORKER", "HOST", "PID", "STATE", *sizes), rows)


def show_stacks(rows: list[dict[str, Any]]) -> None:
    """Ranks that are in the same place are shown together, and the odd one out comes first."""
    from relit.spec.ranges import format_ranks

    alike = collections.defaultdict(list)
    for row in rows:
        stack = row["stack"] if row["state"] == "running" else None
        alike[row["gang"], row["state"], stack].append(row["rank"])
    for (gang, state, stack), ranks in sorted(alike.items(), key=lambda each: (each[0][0], len(each[1]))):
        show(f"{gang}, {format_ranks(ranks)}: {state}{', innermost call first' * bool(stack)}", bold=True)
        show(f"{stack}\n" if stack else "")
