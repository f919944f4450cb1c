"""Tune a learning rate and a batch size with DDP trials side by side, each on its own half of the devices.

Run it with RELIT_BACKEND set to local, kubernetes, slurm or ray. `--gpus 24` gives each of two trials 12
GPUs; with none, each trial has two CPU workers. With `--path`, a second run skips what has finished.
"""

import argparse
import itertools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import relit


def train(lr, batch_size, steps=30):
    """Ordinary DDP, which knows nothing of relit."""
    on_gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        torch.manual_seed(dist.get_rank())
        model = DistributedDataParallel(torch.nn.Linear(16, 1).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        for _ in range(steps):
            inputs = torch.randn(batch_size, 16, device=device)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            if not loss < 1e6:
                raise FloatingPointError(f"the loss diverged at lr={lr}")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()
    finally:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=0, help="how many GPUs to use in all: 0, or 2 or more")
    parser.add_argument("--path", help="a folder to keep the results in")
    options = parser.parse_args()

    compute = relit.Compute(gpus=1) if options.gpus else relit.Compute(cpus=0.25)
    compute.distribute("pytorch", workers=options.gpus // 2 if options.gpus else 2)
    configs = [{"lr": lr, "batch_size": size} for lr, size in itertools.product([0.01, 0.1, 10], [32, 128])]

    trials = relit.sweep(train, configs, compute, parallel=2, recovery=relit.Recovery(), path=options.path)

    for trial in trials:
        print(trial.config, f"failed: {trial.error!r}" if trial.error else f"loss {trial.result[0]:.3g}")
    best = min((trial for trial in trials if trial.error is None), key=lambda trial: trial.result[0])
    print(f"best: lr={best.config['lr']}")


if __name__ == "__main__":
    main()
