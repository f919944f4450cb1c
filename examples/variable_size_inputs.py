"""Train on scans of varying size, where now and then one rank's batch does not fit in memory.

    python examples/variable_size_inputs.py

The four ranks run on this machine's CPU under a real memory limit. A rank that runs out splits its batch,
so every step completes and no scan is lost.
"""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import relit
from relit.torch import Samples, StepGuard

RANKS = 4
STEPS = 12
SCANS_PER_RANK = 8
CHANNELS = 8


class Classifier(nn.Module):
    """GroupNorm, unlike BatchNorm, gives the same gradient however a batch is split."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, CHANNELS, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(2, CHANNELS), nn.Conv2d(CHANNELS, CHANNELS, 1), nn.ReLU())
            for _ in range(4)
        )
        self.head = nn.Linear(CHANNELS, 2)

    def forward(self, scans):
        return self.head(torch.cat([self.features(scan) for scan in scans]))

    def features(self, scan):
        hidden = self.stem(scan[None])
        for block in self.blocks:
            hidden = hidden + checkpoint(block, hidden, use_reentrant=False)
        return hidden.mean((2, 3))


def load_batch(rank, step):
    """Noise, brighter for label 1. About one batch in twenty comes from a high-resolution scanner."""
    draw = random.Random(f"{rank} {step}")
    smallest, largest = (280, 360) if draw.random() < 0.05 else (16, 48)
    labels = torch.randint(2, (SCANS_PER_RANK,))
    scans = [
        torch.randn(1, draw.randint(smallest, largest), draw.randint(smallest, largest)) + label - 0.5
        for label in labels
    ]
    return Samples(scans), labels


def train(steps):
    dist.init_process_group("gloo")
    try:
        rank = dist.get_rank()
        torch.manual_seed(rank)
        model = DistributedDataParallel(Classifier())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        guard = StepGuard(model)

        def loss_fn(piece):
            scans, labels = piece
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return nn.functional.cross_entropy(model(scans), labels)

        outcomes = []
        for step in range(steps):
            optimizer.zero_grad()
            outcome = guard.backward(loss_fn, load_batch(rank, step))
            if outcome.should_step:
                optimizer.step()
            outcomes.append(outcome)
        return outcomes
    finally:
        dist.destroy_process_group()


def main():
    compute = relit.Compute(cpus=0.5, memory_limit="64Mi").distribute("pytorch", workers=RANKS)
    with relit.fn(train).to(compute) as train_ddp:
        by_rank = train_ddp(steps=STEPS)

    for step, outcomes in enumerate(zip(*by_rank, strict=True)):
        line = f"step {step:2}: loss {outcomes[0].loss:.3f} on {outcomes[0].samples} scans"
        for rank, outcome in enumerate(outcomes):
            if outcome.pieces > 1:
                cause = "ran out of memory" if outcome.faults else "remembered its limit"
                line += f"; rank {rank} {cause} and used {outcome.pieces} pieces"
        print(line)
    trained, lost = sum(each.samples for each in by_rank[0]), sum(each.dropped for each in by_rank[0])
    print(f"{trained} scans trained on, {lost} lost")


if __name__ == "__main__":
    main()
