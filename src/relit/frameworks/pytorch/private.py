"""Every private name of torch that the launcher relies on. Where one is missing, ranks are replaced."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
_rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")

_UNUSED_TAG = 0x72656C69

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def supported() -> bool:
    return (
        hasattr(_rendezvous, "_rendezvous_handlers")
        and hasattr(_c10d, "_new_process_group_helper")
        and all(hasattr(getattr(_c10d, "_world", None), name) for name in ("pg_map", "group_count"))
    )


def unpin_default_group() -> None:
    """DDP imports this module lazily, and its default arguments would then hold the first group for ever."""
    importlib.import_module("torch.distributed.nn.functional")


def wrap_public(name: str, wrap: Wrap) -> None:
    wrapped = wrap(getattr(_c10d, name))
    setattr(_c10d, name, wrapped)
    setattr(dist, name, wrapped)


def wrap_group_creation(wrap: Wrap) -> None:
    _c10d._new_process_group_helper = wrap(_c10d._new_process_group_helper)


def wrap_rendezvous(scheme: str, wrap: Wrap) -> None:
    _rendezvous._rendezvous_handlers[scheme] = wrap(_rendezvous._rendezvous_handlers[scheme])


def open_groups() -> list[Any]:
    return list(_c10d._world.pg_map)


def gloo_backends(group: Any) -> list[Any]:
    with contextlib.suppress(RuntimeError, AttributeError):
        return [group._get_backend(torch.device("cpu"))]
    return []


def endless_receive(backend: Any) -> Any:
    """A receive that nobody answers, or None. It sends nothing, and keeps the back end's connections open."""
    with contextlib.suppress(RuntimeError, AttributeError, MemoryError):
        if backend.name() == "gloo" and backend.size() > 1:
            return backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG)
    return None


def restart_group_names() -> None:
    """Groups are named by a counter, which a failed init leaves ahead of a fresh rank's."""
    _c10d._world.group_count = 0


def collectives_started(group: Any) -> int:
    with contextlib.suppress(RuntimeError, AttributeError):
        return int(group._get_sequence_number_for_group())
    return 0


def can_abort_nccl() -> bool:
    if not hasattr(_c10d, "_abort_process_group") or not dist.is_nccl_available():
        return False
    return bool(torch.__version__ >= "2.7.1" and torch.cuda.nccl.version() >= (2, 26, 2))


def abort_all_groups() -> None:
    _c10d._abort_process_group()


def detach_reducer(wrapper: Any) -> None:
    """Make a DDP wrapper let go of its process group."""
    wrapper._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = wrapper.process_group = None


def has_communication_hook(wrapper: Any) -> bool:
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def forget_device_count() -> None:
    """Older releases cache the count, which the template may have read with other devices visible."""
    getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
