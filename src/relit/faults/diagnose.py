"""Names the root cause in an error's text or in a whole log.

A log is read a block at a time, each with a margin of its neighbours, and only the best findings are kept.
So memory is constant, and text and files get the same answer.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
from collections.abc import Iterable

from relit.faults.advice import advice_for, device_advice
from relit.faults.fault import OUT_OF_MEMORY, Fault, Kind
from relit.faults.findings import Finding, all_phrases, findings, heaviest_unlisted, matches, possible_phrases
from relit.faults.lazy import regex
from relit.faults.logfile import BLOCK_CHARS, BinaryFile, blocks, read_text
from relit.faults.logtext import Page, lines, plain
from relit.faults.sizes import read_sizes

__all__ = ["advice_for", "diagnose", "diagnose_stream", "poisons_process", "prepare"]

_MARGIN_CHARS = 2000
_SHORT_CHARS = 4000
#: How many later messages of the root cause's kind are read for the sizes that it lacks.
_SIZE_TRIES = 8


def diagnose(text: str | bytes) -> Fault:
    """The root cause that an error message or a log shows.

    Text with no known fault gives the kind `other`, whose message is None if it shows no error at all.
    """
    if isinstance(text, bytes | bytearray | memoryview):
        return diagnose_stream(io.BytesIO(text))
    if not isinstance(text, str):
        raise TypeError(
            f"diagnose() reads str or bytes, not {type(text).__name__}. Pass a file's contents, or for an "
            "exception e, f'{type(e).__name__}: {e}'."
        )
    return _diagnose(text[at : at + BLOCK_CHARS] for at in range(0, len(text), BLOCK_CHARS))


def diagnose_stream(binary_file: BinaryFile) -> Fault:
    """`diagnose` for a log of any size, in UTF-8 or UTF-16, gzipped or not."""
    return _diagnose(read_text(binary_file))


def poisons_process(text: str) -> bool:
    """Whether the process that gave this error cannot be used again."""
    phrases = [(pattern, phrase) for pattern, phrase in all_phrases() if pattern.poisons]
    return any(matches(Page(lines(plain(text))), phrases))


def prepare() -> None:
    """Compiles what the first `diagnose` would, so that processes forked later need not do it in a fault."""
    for sample in (
        "[rank0]: OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB",
        "MemoryError: ",
        'File "a.py", line 1\nValueError: a\nKilled\nERROR',
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes",
        "RuntimeError: gloo: Connection closed by peer",
    ):
        diagnose(sample)


def _diagnose(pieces: Iterable[str]) -> Fault:
    verdict = _Verdict()
    texts = itertools.chain([""], map(plain, blocks(pieces)), [""])
    before, block = next(texts), next(texts)
    for after in texts:
        verdict.read(before[-_MARGIN_CHARS:], block, after[:_MARGIN_CHARS])
        before, block = block, after
    return verdict.fault


class _Verdict:
    """The best account so far of what went wrong."""

    def __init__(self) -> None:
        self.fault = Fault(Kind.OTHER)
        self._weight = 0
        self._size_tries = 0

    def read(self, before: str, block: str, after: str) -> None:
        text = before + block + after
        phrases = all_phrases()
        if len(text) > _SHORT_CHARS:
            phrases = possible_phrases(text)
            if heaviest_unlisted(block) <= self._weight and not any(
                pattern.weight > self._weight or self._lacks_sizes(pattern.kind) for pattern, _ in phrases
            ):
                return
        leading, own = lines(before) if before else [], lines(block, continues=bool(before))
        page = Page(leading + own + (lines(after, continues=True) if after else []))
        start, end = page.starts[len(leading)], page.starts[len(leading) + len(own)]
        for finding in findings(page, phrases):
            if not start <= finding.offset < end:
                continue
            if finding.weight > self._weight:
                self._replace(page, finding)
            elif self._lacks_sizes(finding.pattern.kind):
                self._add_sizes(page, finding)

    def _lacks_sizes(self, kind: Kind) -> bool:
        return kind is self.fault.kind and self._size_tries > 0

    def _replace(self, page: Page, finding: Finding) -> None:
        earlier, pattern = self.fault, finding.pattern
        rank, host = page.origin(finding.offset)
        if rank is None and pattern.kind is Kind.CRASH:
            rank, host = _launcher_origin(page, finding.offset, host)
        advice = pattern.advice or advice_for(pattern.kind)
        self.fault = Fault(pattern.kind, rank, None, host, page.message(finding.offset), advice=advice)
        self._weight = finding.weight
        self._size_tries = _SIZE_TRIES if pattern.kind in OUT_OF_MEMORY else 0
        if self._size_tries:
            self._add_sizes(page, finding)
        if self._size_tries and earlier.kind is pattern.kind:
            self.fault = dataclasses.replace(
                self.fault, requested_bytes=earlier.requested_bytes, capacity_bytes=earlier.capacity_bytes
            )

    def _add_sizes(self, page: Page, finding: Finding) -> None:
        before, text = page.around(finding.offset, 200, 1500)
        # Stop at the next rank's message, whose figures are its own.
        second = text.find("tried to allocate", text.find("tried to allocate") + 1)
        text = text[:second] if second > 0 else text
        sizes = read_sizes(text)
        if sizes.requested is None and sizes.capacity is None:
            sizes = read_sizes(before + text)
        self._size_tries -= 1
        if sizes.requested is None and sizes.capacity is None:
            return
        self._size_tries = 0
        advice = device_advice(sizes, text) if self.fault.kind is Kind.DEVICE_OOM else self.fault.advice
        self.fault = dataclasses.replace(
            self.fault, requested_bytes=sizes.requested, capacity_bytes=sizes.capacity, advice=advice
        )


def _launcher_origin(page: Page, offset: int, host: str | None) -> tuple[int | None, str | None]:
    """The rank and the host in torchrun's closing summary, or the task that srun names."""
    text = page.text[max(offset - 400, 0) : offset + 4000]
    summary = r"Root Cause .{0,120}?host : (\S{1,64}) rank : (\d{1,6})"
    if match := regex(summary).search(text):
        return int(match[2]), match[1]
    match = regex(r": task (\d{1,6}): ").search(page.lines[page.line_at(offset)].text)
    return int(match[1]) if match else None, host
