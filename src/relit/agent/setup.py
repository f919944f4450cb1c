"""Making a host ready for a plan: its GPUs, its image and its template."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable

from relit.agent.children import Children
from relit.agent.content import Content
from relit.agent.environment import base_environment, expand
from relit.agent.template import Blueprint, Templates
from relit.frameworks.registry import framework_of
from relit.spec.placement import assign_gpus
from relit.system import gpus
from relit.wire.plan import Host, Plan


class Setup:
    def __init__(
        self, folder: str, children: Children, content: Content, on_output: Callable[[int, bytes], None]
    ) -> None:
        self.templates: Templates | None = None
        #: What a rank that started now would have.
        self.environment: dict[str, str] = {}
        self.directory = ""
        self.gpus_by_worker: list[list[str]] = []
        self._folder = folder
        self._children = children
        self._content = content
        self._on_output = on_output
        self._template_key: object = None

    async def prepare(self, plan: Plan, host: Host) -> bool:
        """Returns whether the template is a new one, so that the ranks have to be new too."""
        spec = plan.spec
        self.gpus_by_worker = await asyncio.to_thread(_place, plan, host)
        self.directory = self._working_directory(plan)
        environment = base_environment(plan, host)
        for step in spec.runtime.steps:
            expand(step["variables"], environment)
        environment.update(spec.runtime.env_vars)
        self.environment = environment

        framework = framework_of(spec.layout)
        preload = framework.preload if spec.runtime.preload is None else tuple(spec.runtime.preload)
        key = (
            spec.runtime,
            preload,
            spec.layout.options,
            framework.template_environment(spec),
            plan.import_time_variables(),
            environment["OMP_NUM_THREADS"],
        )
        is_new = self.templates is None or key != self._template_key
        if self.templates is None or is_new:
            if self.templates:
                self.templates.close()
            requirement = framework.requirement if spec.runtime.preload is None else ""
            blueprint = Blueprint(sys.executable, environment, preload, requirement, self._folder)
            self.templates, self._template_key = Templates(blueprint, self._children, self._on_output), key
        return is_new

    def _working_directory(self, plan: Plan) -> str:
        if plan.project_root is None:
            return plan.directory
        inside = os.path.relpath(plan.directory, plan.project_root)
        copy = os.path.join(
            self._content.home_of(plan.project_root), "" if inside.startswith("..") else inside
        )
        directory = os.path.normpath(plan.spec.runtime.working_dir or copy)
        os.makedirs(directory, exist_ok=True)
        return directory


def _place(plan: Plan, host: Host) -> list[list[str]]:
    spec = plan.spec
    if not spec.resources.gpus:
        return [[] for _ in host.workers]
    if host.gpus is None:
        available = gpus.visible(gpus.installed(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    else:
        available = gpus.granted(host.gpus)
    assigned = assign_gpus(spec.resources.gpus, len(host.workers), spec.layout.num_proc, available)
    return [[gpu.id for gpu in devices] for devices in assigned]
