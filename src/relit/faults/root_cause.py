"""Choosing, among all that the ranks reported, the fault that caused the rest."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence

from relit.faults.fault import Fault, Kind

#: What a rank sees when another has failed. The higher the number, the less it says about why.
_SECONDARY = {Kind.COLLECTIVE_TIMEOUT: 1, Kind.PEER_FAILURE: 2}
_FRAME = re.compile(r'File "(.*?)", line (\d+)')


def is_secondary(kind: Kind) -> bool:
    return kind in _SECONDARY


def root_cause(faults: Sequence[Fault]) -> int:
    """The index of the first fault that is not a mere consequence. `faults` is in order of arrival."""
    return min(range(len(faults)), key=lambda index: _SECONDARY.get(faults[index].kind, 0))


def odd_one_out(stacks: Mapping[int, str], stopped: Sequence[int]) -> tuple[int | None, str]:
    """The rank that the others are waiting for, and the reason to think so.

    `stacks` has the main thread's stack, innermost frame first, of each rank that has not returned, and
    an empty one for each that has.
    """
    if stopped:
        return min(stopped), "its process is stopped"
    waiting = {rank for rank, stack in stacks.items() if _in_collective(stack)}
    apart = sorted(set(stacks) - waiting)
    if waiting and apart:
        doing = "has returned" if not stacks[apart[0]] else "is somewhere else"
        return apart[0], f"it {doing} while others wait in a collective"
    places = collections.defaultdict(list)
    for rank, stack in stacks.items():
        if stack:
            places[tuple(_FRAME.findall(stack))].append(rank)
    groups = sorted(places.values(), key=len)
    if len(groups) == 1 and len(groups[0]) == 1:
        return groups[0][0], "it is the only one still running"
    if len(groups) > 1 and len(groups[0]) < len(groups[1]):
        return min(groups[0]), "its stack differs from the others'"
    return None, ""


def _in_collective(stack: str) -> bool:
    innermost = _FRAME.search(stack)
    places = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "relit/torch/", "horovod/")
    return innermost is not None and any(place in innermost[1] for place in places)
