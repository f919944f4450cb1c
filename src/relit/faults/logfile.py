"""Turns a log, however it was saved, into blocks of text of a bounded size."""

from __future__ import annotations

import codecs
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Protocol

BLOCK_CHARS = 1 << 17
_READ_BYTES = 1 << 18
_SNIFF_BYTES = 256
_GZIP_MAGIC = b"\x1f\x8b\x08"


class BinaryFile(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read_text(file: BinaryFile) -> Iterator[str]:
    """The file's text, in pieces. It never seeks, so a pipe will do."""
    head, chunks = _peek(_read(file))
    if head.startswith(_GZIP_MAGIC):
        head, chunks = _peek(_gunzip(chunks))
    encoding = _encoding(head)
    # UTF-16 only where it is needed: UTF-8 with its NULs dropped also reads a log that is partly UTF-16.
    return codecs.iterdecode(chunks, encoding, errors="replace")


def blocks(pieces: Iterable[str]) -> Iterator[str]:
    """The same text cut at line ends, or failing that between words, wherever the pieces were cut."""
    pending = ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > BLOCK_CHARS:
            end = _cut(pending, start + BLOCK_CHARS // 2, start + BLOCK_CHARS)
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending


def _cut(text: str, earliest: int, latest: int) -> int:
    for separator in "\n\r ":
        if (at := text.rfind(separator, earliest, latest)) >= 0:
            return at + 1
    return latest


def _read(file: BinaryFile) -> Iterator[bytes]:
    while chunk := file.read(_READ_BYTES):
        if isinstance(chunk, str):
            raise TypeError("The log is open as text. Open it with 'rb', or pass sys.stdin.buffer.")
        yield chunk


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _SNIFF_BYTES:
            break
    return head[:_SNIFF_BYTES], itertools.chain([head], chunks)


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Reads every member, and as much as there is of one that a dying job cut short."""
    member = zlib.decompressobj(wbits=31)
    for data in chunks:
        while data:
            if member.eof:
                data = data.lstrip(b"\0")
                if not data:
                    break
                if data[0] != _GZIP_MAGIC[0]:
                    return
                member = zlib.decompressobj(wbits=31)
            try:
                yield member.decompress(data, _READ_BYTES)
            except zlib.error as error:
                raise ValueError(f"The gzip data is damaged ({error}). Copy the log again.") from None
            data = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
