"""Kubetorch's `config`: a value that was assigned, else `KT_<KEY>`, else the default."""

from __future__ import annotations

import getpass
import os
import re
from collections.abc import Iterator
from typing import Any

from relit.spec.spelling import unknown

_KEYS = (
    "username",
    "stream_logs",
    "stream_metrics",
    "namespace",
    "volumes",
    "install_namespace",
    "install_url",
    "api_url",
    "cluster_config",
)


class Config:
    def __init__(self) -> None:
        vars(self)["_assigned"] = {}

    def get(self, key: str) -> Any:
        _check(key)
        value = self._assigned.get(key, os.environ.get(f"KT_{key.upper()}"))
        if key == "username":
            return _as_label(value or _login())
        if key in ("stream_logs", "stream_metrics"):
            return (
                key == "stream_logs" if value is None else str(value).lower() not in ("0", "false", "no", "")
            )
        return value

    def set(self, key: str, value: Any) -> Any:
        _check(key)
        self._assigned[key] = value
        return self.get(key)

    def __getattr__(self, key: str) -> Any:
        if key not in _KEYS:
            raise AttributeError(unknown("setting", key, _KEYS))
        return self.get(key)

    def __setattr__(self, key: str, value: Any) -> None:
        self.set(key, value)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((key, self.get(key)) for key in _KEYS)


def _check(key: str) -> None:
    if key not in _KEYS:
        raise ValueError(unknown("setting", key, _KEYS))


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user{os.getuid()}"


def _as_label(name: str) -> str:
    """It starts the names of gangs, which clusters want as DNS labels."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[:16].rstrip("-") or "user"


config = Config()
