"""What a detached client needs on a Ray node, which is nothing: it finds Ray as any program there does."""

from __future__ import annotations

from relit.backends.keepers import Hosting
from relit.backends.ray.backend import Ray


def hosting(backend: Ray) -> Hosting:
    return Hosting(packages=(), options={})
