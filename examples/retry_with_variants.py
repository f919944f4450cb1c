"""Retry with other settings after an out-of-memory. It runs on the CPU, under a real memory limit."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import relit


def train(batch_size, accumulate=1):
    dist.init_process_group("gloo")
    try:
        layers = torch.nn.Sequential(torch.nn.Linear(32, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1))
        model = DistributedDataParallel(layers)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(accumulate):
                inputs = torch.randn(batch_size, 32)
                loss = (model(inputs) - inputs[:, :1]).square().mean()
                (loss / accumulate).backward()
            optimizer.step()
        return loss.item()
    finally:
        dist.destroy_process_group()


def main():
    compute = relit.Compute(cpus=0.5, memory_limit="160Mi").distribute("pytorch", workers=2)
    # Each variant keeps the number of samples in an update.
    variants = [{"batch_size": 8192, "accumulate": 2}, {"batch_size": 2048, "accumulate": 8}]

    with relit.fn(train).to(compute, recovery=relit.Recovery(variants=variants)) as train_ddp:
        losses = train_ddp(batch_size=16384)
        for attempt in train_ddp.attempts:
            print(f"{attempt.kwargs}: {attempt.fault.kind if attempt.fault else 'finished'}")
        print(f"loss {losses[0]:.3f}")


if __name__ == "__main__":
    main()
