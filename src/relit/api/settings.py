"""Kubetorch's small option objects, and the parts of its surface that relit leaves out."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NoReturn

SERIALIZATIONS = ("json", "pickle", "none")

_NO_DEBUGGER = "relit has no remote debugger. Call the function locally to debug it."


@dataclass
class LoggingConfig:
    """relit uses `stream_logs` and `level`. The rest tune a log service that it does not have."""

    stream_logs: bool | None = None
    level: str = field(default_factory=lambda: os.environ.get("KT_LOG_LEVEL", "info"))
    include_system_logs: bool = False
    include_events: bool = True
    grace_period: float = 2.0
    include_name: bool = True
    poll_timeout: float = 1.0
    grace_poll_timeout: float = 0.5
    shutdown_grace_period: float = 0


@dataclass
class MetricsConfig:
    interval: int = 30
    scope: str = "resource"


@dataclass
class DebugConfig:
    mode: str = "pdb"
    port: int = 5678

    def __post_init__(self) -> None:
        deep_breakpoint()


def deep_breakpoint(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(_NO_DEBUGGER)


def refuse_adoption(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} is not supported: relit starts its own workers. Use a plain Compute with service_template=."
    )


class Endpoint:
    def __init__(self, url: str | None = None, selector: Any = None) -> None:
        refuse_adoption("Endpoint")


def app(
    name: str | None = None, port: int | None = None, health_check: str | None = None, **compute: Any
) -> None:
    """Does nothing, as in Kubetorch under plain `python`. To run a program, use `fn(main).to(...)`."""
