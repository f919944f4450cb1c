"""Keeping a probe out of the user's experiment tracker."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def wandb_off() -> Iterator[None]:
    """Disable the Weights & Biases runs that start in this block, and no others."""
    wandb: Any = sys.modules.get("wandb")
    mode, init = os.environ.get("WANDB_MODE"), getattr(wandb, "init", None)
    has_run = getattr(wandb, "run", None) is not None
    os.environ["WANDB_MODE"] = "disabled"
    if init:
        # An explicit mode= would win over the variable.
        wandb.init = functools.wraps(init)(lambda *args, **kw: init(*args, **{**kw, "mode": "disabled"}))
    if not has_run:
        _forget_settings()
    try:
        yield
    finally:
        if init:
            wandb.init = init
        if not has_run:
            _forget_settings()
        os.environ.pop("WANDB_MODE", None)
        if mode is not None:
            os.environ["WANDB_MODE"] = mode


def _forget_settings() -> None:
    """wandb reads the environment once, so the real run after a probe would be disabled too."""
    wandb: Any = sys.modules.get("wandb")
    if wandb is not None:
        for name in ("finish", "teardown"):
            with contextlib.suppress(Exception):
                getattr(wandb, name)()
