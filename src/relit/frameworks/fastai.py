"""fastai's `distrib_ctx` on CPU workers. On GPUs it needs only accelerate's stack and torch's."""

from __future__ import annotations

from typing import Any

import torch
from fastai.distributed import DistributedDL

from relit.frameworks.base import RankServices, Stack


class FastaiStack(Stack):
    def __init__(self, rank: RankServices) -> None:
        super().__init__(rank)
        if not torch.cuda.is_available():
            broadcast_on_cpu()


def broadcast_on_cpu() -> None:
    """fastai shares each epoch's order through `.cuda()`, whatever the back end."""

    def broadcast(loader: Any, indices: list[int], source: int) -> list[int]:
        shared = torch.tensor(indices, dtype=torch.long)
        torch.distributed.broadcast(shared, source)
        return shared.tolist()

    DistributedDL._broadcast = broadcast
