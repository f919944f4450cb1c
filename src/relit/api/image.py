"""What the workers' environment is made from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Image:
    """A base container and steps that run on each worker, in order. Each step returns the image."""

    def __init__(
        self,
        name: str | None = None,
        image_id: str | None = None,
        python_path: str | None = None,
        install_cmd: str | None = None,
    ) -> None:
        self.name, self.image_id, self.python_path, self.install_cmd = (
            name,
            image_id,
            python_path,
            install_cmd,
        )
        self.steps: list[dict[str, Any]] = []

    def from_docker(self, image_id: str) -> Image:
        self.image_id = image_id
        return self

    def set_env_vars(self, env_vars: Mapping[str, object]) -> Image:
        """`$NAME` and `${NAME}` expand on the worker, and see the entries before them."""
        self.steps.append({"kind": "env", "variables": as_variables(env_vars)})
        return self

    def __repr__(self) -> str:
        return f"Image(image_id={self.image_id!r}, {len(self.steps)} steps)"


def as_variables(env_vars: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(env_vars, Mapping):
        raise TypeError(f"env_vars must be a dict of names and values, not a {type(env_vars).__name__}.")
    variables = {name: str(value) for name, value in env_vars.items()}
    for name, value in variables.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set: a variable needs a name without '=', and no NUL byte.")
    return variables
