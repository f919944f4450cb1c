"""Horovod on two workers, with no MPI and no `horovodrun`."""

import horovod.torch as hvd
import torch
from torch import nn

import relit


def train(batch_size=32, steps=20):
    hvd.init()
    model = nn.Sequential(nn.Linear(16, 8192), nn.ReLU(), nn.Linear(8192, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-4)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for _ in range(steps):
        batch = torch.randn(batch_size, 16)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.mean(1, keepdim=True))
        loss.backward()
        optimizer.step()
    checksum = sum(weights.sum().item() for weights in model.parameters())
    return {"ranks": hvd.size(), "loss": loss.item(), "checksum": checksum}


if __name__ == "__main__":
    with relit.fn(train).to(relit.Compute(cpus=1).distribute("horovod", workers=2)) as remote:
        print(remote())
