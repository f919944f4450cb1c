"""Finish a run whose ranks are pre-empted and killed, with the very weights of an undisturbed one.

After a notice, all ranks stop at the same commit and no step is lost. After a kill, they go back to the
last snapshot, which is held outside their processes.
"""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn

import relit


def train(steps, signals=()):
    dist.init_process_group("gloo")
    try:
        here = relit.context()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.1), nn.Tanh(), nn.Linear(64, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        guard = relit.torch.StepGuard(model)
        torch.manual_seed(1 + here.rank)
        state = relit.torch.TrainState(model=model, optimizer=optimizer, guard=guard, step=0)
        first = state.step

        def loss_fn(inputs):
            return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()

        while state.step < steps:
            if here.rank == 1 and here.attempt < len(signals) and state.step == first + 20:
                os.kill(os.getpid(), signals[here.attempt])  # what a scheduler would do
            optimizer.zero_grad()
            guard.backward(loss_fn, torch.randn(32, 16))
            optimizer.step()
            state.step += 1
            state.commit()
        return nn.utils.parameters_to_vector(model.parameters()).tolist()
    finally:
        dist.destroy_process_group()


def main():
    compute = relit.Compute(cpus=0.5, grace_period=30).distribute("pytorch", workers=2)

    with relit.fn(train).to(compute, recovery=relit.Recovery()) as train_ddp:
        weights = train_ddp(steps=200, signals=[signal.SIGTERM, signal.SIGKILL])
        print("attempts:", *(each.fault.kind if each.fault else "finished" for each in train_ddp.attempts))
        print("same weights as an undisturbed run:", weights == train_ddp(steps=200))


if __name__ == "__main__":
    main()
