"""Reading and writing whole ranges of open files, and having many open."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource

#: What `flock` fails with on some cluster file systems.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def write_at(descriptor: int, data: memoryview, start: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, start)
        data, start = data[count:], start + count


def read_at(descriptor: int, space: memoryview, start: int) -> None:
    while space:
        count = os.preadv(descriptor, [space], start)
        if not count:
            raise EOFError("The file is shorter than it should be.")
        space, start = space[count:], start + count


@functools.cache
def allow_many_open() -> None:
    """The usual soft limit of 1,024 descriptors would stop a snapshot at 16 GB."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 18)), hard))
