"""Common base images. Each function returns a fresh `Image`."""

from __future__ import annotations

from relit.api.image import Image


def debian() -> Image:
    return Image("debian", "python:3.12-slim-bookworm")


def ubuntu() -> Image:
    """Ubuntu's own image has no Python, which a worker needs. This one adds it, with the build tools."""
    return Image("ubuntu", "buildpack-deps:24.04", python_path="python3")


def python(version: str) -> Image:
    return Image(f"python{version}", f"python:{version}-slim")


def ray(version: str = "latest") -> Image:
    return Image("ray", f"rayproject/ray:{version}")


def pytorch(version: str = "23.12-py3") -> Image:
    return Image("pytorch", f"nvcr.io/nvidia/pytorch:{version}")


def Python310() -> Image:
    return python("3.10")


def Python311() -> Image:
    return python("3.11")


def Python312() -> Image:
    return python("3.12")


Debian, Ubuntu, Ray, Pytorch2312 = debian, ubuntu, ray, pytorch
