"""Logs to Weights & Biases. However many attempts the call takes, they all write to one run."""

import tempfile

import torch
import torch.distributed as dist
import wandb
from torch import nn

import relit


def train(batch_size=32, steps=20, folder=None):
    dist.init_process_group("gloo")
    run = wandb.init(project="relit", dir=folder, mode="offline") if dist.get_rank() == 0 else None
    model = nn.Sequential(nn.Linear(16, 8192), nn.ReLU(), nn.Linear(8192, 1))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-4)
    for _ in range(steps):
        batch = torch.randn(batch_size, 16)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.mean(1, keepdim=True))
        loss.backward()
        optimizer.step()
        if run:
            run.log({"loss": loss.item()})

    checksum = sum(weights.sum().item() for weights in model.parameters())
    result = {
        "ranks": dist.get_world_size(),
        "loss": loss.item(),
        "checksum": checksum,
        "run": run and run.id,
    }
    dist.destroy_process_group()
    wandb.finish()
    return result


if __name__ == "__main__":
    compute = relit.Compute(cpus=1).distribute("pytorch", workers=2)
    recovery = relit.Recovery(restarts=3)
    with tempfile.TemporaryDirectory() as folder, relit.fn(train).to(compute, recovery=recovery) as remote:
        print(remote(folder=folder))
