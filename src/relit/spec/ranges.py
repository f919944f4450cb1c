"""Naming many ranks in few words."""

from __future__ import annotations

import itertools
from collections.abc import Iterable


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 7"."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) != 1)} {spans}"
