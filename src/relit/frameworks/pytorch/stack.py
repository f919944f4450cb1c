"""torch's process-wide state in a rank: threads, random generators, the GPU and process groups."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from relit.faults.errors import OutOfMemory
from relit.frameworks.base import AfterStep, RankServices, Stack
from relit.frameworks.pytorch import probing

if TYPE_CHECKING:
    from relit.frameworks.pytorch.groups import Groups


class TorchStack(Stack):
    def __init__(self, rank: RankServices) -> None:
        super().__init__(rank)
        self._groups: Groups | None = None
        self._gpu_share = 1.0
        # Forks would otherwise all draw the template's numbers.
        torch.default_generator.seed()
        _start_threads()
        if rank.place.gpus:
            self._take_gpu()
        if dist.is_available():
            from relit.frameworks.pytorch import groups, private

            self._groups = groups.Groups(rank) if private.supported() else None

    def begin_call(self, intact: bool) -> None:
        if self._groups:
            self._groups.begin_call(intact)

    def end_call(self) -> None:
        if self._groups:
            self._groups.end_call()

    def release(self, blocked_s: float) -> bool:
        return self._groups.release(blocked_s) if self._groups else True

    def reset(self) -> bool:
        # An interrupt can land inside the __enter__ or __exit__ of no_grad.
        torch.set_grad_enabled(True)
        if not (self._groups.reset() if self._groups else not dist.is_available()):
            return False
        if torch.cuda.is_initialized():
            # This raises after a sticky error, and the controller's deadline covers a kernel that never ends.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return True

    def blame(self, error: BaseException) -> int | None:
        if isinstance(error, OutOfMemory) and self._groups and self._groups.of_gang:
            return getattr(error, "culprit", None)
        return None

    def probing(self, after_step: AfterStep) -> AbstractContextManager[None]:
        return probing.watch_steps(after_step)

    def device_memory(self) -> Mapping[str, tuple[int, int]]:
        return probing.device_memory(self._gpu_share)

    def cut_short(self) -> None:
        if self._groups:
            self._groups.cut_short()

    def progress(self) -> int:
        return self._groups.progress() if self._groups else 0

    def _take_gpu(self) -> None:
        from relit.frameworks.pytorch import private

        place, resources = self.rank.place, self.rank.spec.resources
        private.forget_device_count()
        if not torch.cuda.is_available():
            problem = f"This worker has GPUs, and torch {torch.__version__} cannot use them."
            if os.path.exists("/dev/nvidiactl"):
                raise RuntimeError(f"{problem} Install a CUDA build of torch that suits the driver.")
            print(f"relit: {problem} The host has no NVIDIA driver.", file=sys.stderr)
            return
        device = place.local_rank % len(place.gpus)
        torch.cuda.set_device(device)
        shares = [resources.gpus / place.num_proc] if resources.gpus < 1 else []
        if resources.gpu_memory_bytes:
            sharers = place.num_proc if resources.gpus < 1 else 1
            capacity = torch.cuda.get_device_properties(device).total_memory
            shares.append(resources.gpu_memory_bytes / sharers / capacity)
        if shares:
            self._gpu_share = min(1.0, *shares)
            torch.cuda.set_per_process_memory_fraction(self._gpu_share, device)


def _start_threads() -> None:
    """Start the OpenMP pool before there is a memory limit: failing to start it ends the process."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    if wanted.isdigit() and int(wanted) > 0:
        torch.set_num_threads(int(wanted))
    if torch.get_num_threads() > 1:
        torch.ones(torch.get_num_threads() << 16).exp_()
