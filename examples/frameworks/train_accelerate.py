"""An accelerate loop on two workers, with no `accelerate config` and no `accelerate launch`."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import relit


def train(batch_size=32, steps=20, precision=None):
    accelerator = Accelerator(mixed_precision=precision)
    inputs = torch.randn(batch_size * steps * accelerator.num_processes, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size)
    model = nn.Sequential(nn.Linear(16, 8192), nn.ReLU(), nn.Linear(8192, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=2e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for batch, targets in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), targets)
        accelerator.backward(loss)
        optimizer.step()
    accelerator.end_training()
    checksum = sum(weights.sum().item() for weights in model.parameters())
    return {"ranks": accelerator.num_processes, "loss": loss.item(), "checksum": checksum}


if __name__ == "__main__":
    with relit.fn(train).to(relit.Compute(cpus=1).distribute("pytorch", workers=2)) as remote:
        print(remote())
