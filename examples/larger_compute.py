"""Start on small compute, and move to larger only when the job runs out of memory there.

The sequences grow as training goes on. The committed state moves along, so no step is done twice.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import relit


def train(lengths):
    dist.init_process_group("gloo")
    try:
        model = DistributedDataParallel(torch.nn.Linear(16, 16))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        state = relit.torch.TrainState(model=model, optimizer=optimizer, step=0, snapshot_every=1)
        first = state.step
        while state.step < len(lengths):
            tokens = torch.randn(lengths[state.step], 16)
            optimizer.zero_grad()
            attended = (model(tokens) @ tokens.T).softmax(-1) @ tokens
            (attended - tokens).square().mean().backward()
            optimizer.step()
            state.step += 1
            state.commit()
        return f"steps {first} to {state.step - 1}"
    finally:
        dist.destroy_process_group()


def main():
    small = relit.Compute(cpus=0.5, memory_limit="128Mi").distribute("pytorch", workers=2)
    recovery = relit.Recovery(larger=[small.replace(memory_limit="512Mi")])

    with relit.fn(train).to(small, recovery=recovery) as train_ddp:
        results = train_ddp(lengths=[256] * 20 + [4096] * 2)
        for attempt in train_ddp.attempts:
            print(f"{attempt.compute.memory_limit}: {attempt.fault.kind if attempt.fault else results[0]}")


if __name__ == "__main__":
    main()
