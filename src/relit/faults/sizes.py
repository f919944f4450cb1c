"""Reads the sizes that an out-of-memory message states. It takes lower-case text with single spaces."""

from __future__ import annotations

from typing import NamedTuple

from relit.faults.lazy import regex

_NUMBER = r"(\d{1,20}(?:,\d{3}){0,6}(?:\.\d{1,12})?(?:e\+\d\d)?)"
_SIZE = _NUMBER + r" ?(bytes?|[kmgtpe]i?b|[kmgt]i?|b)?(?![a-z\d]|[.,]\d)"
_POWERS = "bkmgtpe"

# The words that come before a size, and whether a bare number after them counts bytes.
_REQUESTED = (
    ("tried to allocate ", False),
    ("trying to allocate ", False),
    ("attempting to allocate ", False),
    ("attempting to reserve ", False),
    ("unable to allocate ", False),
    ("failed to allocate request for ", False),
    ("failed to allocate ", False),
    ("cannot allocate ", False),
    ("could not allocate ", False),
    ("memory allocating ", False),
    ("memory allocation of ", False),
    ("calloc async ", False),
    ("alloc ", False),
    ("unable to mmap ", False),
    ("buffer of size ", True),
    ("buffer size: ", False),
    ("(size ", True),
    ("malloc of size ", True),
    ("realloc of size ", True),
    (" to ", None),
    (". used ", False),
)
_CAPACITY = (
    "total capacity of ",
    "total capacty of ",
    "max allowed: ",
    "device limit : ",
    "limit set to: ",
    "total memory: ",
    "total memory reported: ",
)


class Sizes(NamedTuple):
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    #: Held by live tensors.
    allocated: int | None = None
    #: Held by the allocator's cache, and by no tensor.
    cached: int | None = None


def read_sizes(text: str) -> Sizes:
    allocated = _before(text, " already allocated") or _before(text, " is allocated by pytorch")
    cached = _before(text, " is reserved by pytorch but") or _before(text, " cached)")
    if allocated is not None and (reserved := _before(text, " reserved in total")) is not None:
        cached = max(reserved - allocated, 0)
    free = _before(text, " is free")
    free = _before(text, " free;") if free is None else free
    return Sizes(_requested(text), _capacity(text), free, allocated, cached)


def process_sizes(text: str) -> list[int]:
    """What each process holds of the GPU, as newer versions of torch list it."""
    parts = text.split(" memory in use")[:-1]
    return [size for part in parts if (size := _before(part + ".", ".", last=True)) is not None]


def _requested(text: str) -> int | None:
    for words, bare in _REQUESTED:
        if bare is None and "failed to extend" not in text:
            continue
        if (size := _after(text, words, bare=bool(bare))) is not None:
            return size
    return None


def _capacity(text: str) -> int | None:
    if (size := _before(text, " total capacity")) is not None:
        return size
    for words in _CAPACITY:
        if (size := _after(text, words)) is not None:
            return size
    if "memory on the node" in text or "memory on node" in text or "of the memory" in text:
        return _after(text, " / ")
    if "memory limit" in text and (match := regex(r"\(\d{1,20} > (\d{1,20})\)").search(text)):
        return int(match[1]) * 1024  # Slurm counts in KiB.
    if "exceeded limit" in text or ", limit " in text:
        return _after(text, "limit ")
    return _after(text, " of ") if ". used " in text else None


def _after(text: str, words: str, *, bare: bool = False) -> int | None:
    at = text.find(words)
    while at >= 0:
        match = regex(_SIZE).match(text, at + len(words))
        if match and (match[2] or bare):
            return _bytes(match[1], match[2])
        at = text.find(words, at + 1)
    return None


def _before(text: str, words: str, *, last: bool = False) -> int | None:
    at = text.rfind(words) if last else text.find(words)
    if at < 0:
        return None
    number, _, unit = " ".join(text[max(at - 40, 0) : at].split(" ")[-2:]).rpartition(" ")
    match = regex(_SIZE).fullmatch(f"{number.lstrip('(')} {unit}")
    return _bytes(match[1], match[2]) if match and match[2] else None


def _bytes(number: str, unit: str | None) -> int:
    """Every unit is a power of 1024: the programs that print GB mean GiB."""
    scale: int = 1024 ** _POWERS.index(unit[0] if unit else "b")
    number = number.replace(",", "")
    return int(number) * scale if number.isdigit() else round(float(number) * scale)


def format_bytes(size: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size} bytes"
