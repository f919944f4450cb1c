"""How a keeper is run: by this program's Python, or in an image under Pyxis or Apptainer."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from relit.backends import bundle
from relit.backends.slurm import commands
from relit.backends.slurm.options import Options
from relit.faults.errors import LaunchError
from relit.spec.notices import notice_once
from relit.spec.spec import Spec
from relit.system import python

_KEEPER = "relit.backends.slurm.keeper"


@dataclass(frozen=True)
class Wrapping:
    keeper: list[str]
    srun_flags: list[str] = field(default_factory=list)
    #: A command for the batch script, so that the image is fetched once and not by every node.
    prepare: list[str] = field(default_factory=list)


def choose(options: Options, spec: Spec) -> str | None:
    """The program that will run the spec's image, if it has one and there is one."""
    if not spec.image_id or options.container == "none":
        return None
    if options.container != "auto":
        return options.container
    if not spec.image_id.endswith(".sif") and "--container-image" in commands.run("srun", "--help"):
        return "pyxis"
    found = next((name for name in ("apptainer", "singularity") if shutil.which(name)), None)
    if found is None:
        notice_once(
            f"image_id={spec.image_id!r} is not used: this cluster shows neither Pyxis nor Apptainer, so "
            "workers run this program's Python. If a module provides one, name it with Slurm(container=)."
        )
    return found


def stage_relit(gang_folder: Path) -> None:
    """An image gets a copy of relit alone: the folder that holds this one may hold another torch too."""
    with tarfile.open(fileobj=io.BytesIO(bundle.archive())) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(gang_folder / "lib")


def wrap(container: str | None, options: Options, spec: Spec, job_folder: Path) -> Wrapping:
    if container is None or spec.image_id is None:
        return Wrapping(python.command(spec.python_path or sys.executable, _KEEPER, str(job_folder)))
    gang_folder, here = job_folder.parent, os.getcwd()
    keeper = python.command(
        spec.python_path or "python3", _KEEPER, str(job_folder), home=str(gang_folder / "lib")
    )
    own = [str(gang_folder), str(_project_root(Path(here)))]
    for path in own:
        if re.search(r"[:,]", path):
            raise LaunchError(f"{path} cannot be mounted in a container: its name has a comma or a colon.")
    mounts = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in (*own, *options.mounts))
    image = spec.image_id
    is_file = image.startswith(("/", "./", "../")) or image.endswith((".sif", ".sqsh"))
    image = os.path.abspath(image) if is_file else image
    if container == "pyxis":
        flags = {"image": image if is_file else _enroot_name(image), "mounts": mounts, "workdir": here}
        return Wrapping(keeper, [f"--container-{name}={value}" for name, value in flags.items()])
    image = image if is_file or "://" in image else f"docker://{image}"
    gpus = ["--nv"] if spec.resources.gpus else []
    return Wrapping(
        [container, "exec", *gpus, "--bind", mounts, "--pwd", here, image, *keeper],
        prepare=[] if is_file else [container, "exec", image, "true"],
    )


def _project_root(here: Path) -> Path:
    marks = (".git", "pyproject.toml")
    return next(
        (each for each in (here, *here.parents[:-1]) if any((each / mark).exists() for mark in marks)), here
    )


def _enroot_name(image: str) -> str:
    """Enroot parts the registry from the image with `#`, where Docker has a slash."""
    image = image.removeprefix("docker://")
    first, slash, rest = image.partition("/")
    is_registry = slash and "#" not in image and (first == "localhost" or re.search(r"[.:]", first))
    return f"{first}#{rest}" if is_registry else image
