"""The frameworks and stacks that relit knows, by name. Each is imported on first use."""

from __future__ import annotations

import pkgutil

from relit.frameworks.base import Framework
from relit.spec.spelling import unknown

FRAMEWORKS = {
    "pytorch": "relit.frameworks.pytorch.framework:PyTorch",
    "spmd": "relit.frameworks.base:Framework",
}

#: By the module whose import calls for them.
STACKS = {"torch": "relit.frameworks.pytorch.stack:TorchStack"}


def framework_named(name: str | None) -> Framework:
    """A pool of workers, which has no name, needs nothing of a framework."""
    if name is not None and name not in FRAMEWORKS:
        raise ValueError(unknown("framework", name, FRAMEWORKS))
    framework: Framework = pkgutil.resolve_name(FRAMEWORKS[name or "spmd"])()
    return framework
