"""Reading text that a person has saved, perhaps on Windows."""

from __future__ import annotations

import codecs


def decode_saved(data: bytes) -> str:
    """UTF-8, or UTF-16 where a byte order mark says so. What cannot be read is replaced."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
