"""Starting one of relit's own programs in another interpreter."""

from __future__ import annotations

import os

#: The folder that holds this copy of the relit package.
PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

# `-c` puts the working directory on the path, where a user's file could shadow a library.
_BOOTSTRAP = (
    "import sys; _, home, module, *rest = sys.argv; "
    "sys.path[:] = [home] * (home not in sys.path) + [entry for entry in sys.path if entry]; "
    "__import__(module, fromlist=['main']).main(*rest)"
)


def command(python: str, module: str, *arguments: str, home: str = PACKAGE_PARENT) -> list[str]:
    """A command line that calls `module.main(*arguments)` with this very copy of relit, or that in `home`."""
    return [python, "-c", _BOOTSTRAP, home, module, *arguments]
