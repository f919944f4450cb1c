"""The batch-size finder beside accelerate's and Lightning's: probes made, and how near the edge each ends.

Every finder sizes the same training steps in a fresh rank, under the same memory limit. The peers run
inside that rank. The edge is found by bisection down to one sample.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import relit
from benchmarks import report

MODELS = ("linear", "quadratic")
STEPS = 3
WIDTH = 64
#: Above any edge. Lightning's own ceiling is lifted to this.
CEILING = 1 << 19
TARGET_PROBES, TARGET_SHARE = 9, 0.97


def network(model: str) -> nn.Module:
    hidden = 1024 if model == "linear" else WIDTH
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.ReLU(), nn.Linear(hidden, WIDTH))


def loss_of(module: nn.Module, model: str, batch_size: int) -> torch.Tensor:
    batch = torch.randn(batch_size, WIDTH)
    output = module(batch)
    return (output if model == "linear" else output @ batch.T).square().mean()


def train(batch_size: int, model: str) -> None:
    module = network(model)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(module, model, batch_size).backward()
        optimizer.step()


def by_accelerate(model: str, edge: int) -> tuple[int, int]:
    """The size that it ends on, and how many it tried."""
    from accelerate.utils import find_executable_batch_size

    tried = []

    # It only goes down, so it gets a good guess: the second power of two above the edge.
    @find_executable_batch_size(starting_batch_size=2 << edge.bit_length())
    def attempt(batch_size: int) -> None:
        tried.append(batch_size)
        train(batch_size, model)

    attempt()
    return tried[-1], len(tried)


def by_lightning(model: str, mode: str) -> tuple[int, int]:
    import lightning
    from lightning.pytorch.tuner import Tuner

    tried = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.batch_size = network(model), 32

        def train_dataloader(self) -> object:
            # Each step draws its own batch, as in `train`. Lightning wants a data set larger than the batch.
            return torch.utils.data.DataLoader(range(STEPS * CEILING), batch_size=1)

        def on_train_start(self) -> None:
            tried.append(self.batch_size)

        def training_step(self, *_: object) -> torch.Tensor:
            return loss_of(self.module, model, self.batch_size)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="relit-bench-") as folder:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet)
        size = Tuner(trainer).scale_batch_size(
            Module(), mode=mode, steps_per_trial=STEPS, init_val=32, margin=0.0, max_val=CEILING
        )
    return size, len(tried)


def run(function: Callable[..., object], **kwargs: object) -> object:
    return function(**kwargs)


def by_relit(remote: relit.Fn, model: str) -> tuple[int, int]:
    with contextlib.redirect_stderr(io.StringIO()):
        found = relit.find_batch_size(remote, kwargs={"function": train, "model": model}, headroom=0)
    return found.batch_size, len(found.probes)


FINDERS = {
    "relit": lambda remote, model, _: by_relit(remote, model),
    "accelerate": lambda remote, model, edge: remote(by_accelerate, model=model, edge=edge)[0],
    "Lightning, doubling": lambda remote, model, _: remote(by_lightning, model=model, mode="power")[0],
    "Lightning, bisection": lambda remote, model, _: remote(by_lightning, model=model, mode="binsearch")[0],
}


def fits(remote: relit.Fn, model: str, batch_size: int) -> bool:
    try:
        remote(train, batch_size=batch_size, model=model)
    except relit.OutOfMemory:
        return False
    return True


def edge_of(fitting: Callable[[int], bool]) -> int:
    low, high = 0, CEILING
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fitting(middle) else (low, middle)
    return low


def measure(compute: relit.Compute, model: str, finders: list[str]) -> dict[str, object]:
    found = {}
    with relit.fn(run).to(compute) as remote:
        edge = edge_of(functools.partial(fits, remote, model))
        for name in finders:
            remote.options(restart_procs=True)(train, batch_size=1, model=model)
            began_at = time.perf_counter()
            size, probes = FINDERS[name](remote, model, edge)
            seconds = time.perf_counter() - began_at
            remote.options(restart_procs=True)(train, batch_size=1, model=model)
            found[name] = {
                "size": size,
                "probes": probes,
                "seconds": seconds,
                "fits": fits(remote, model, size),
            }
    return {"edge": edge, "finders": found}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run batch_size", description=__doc__)
    parser.add_argument("--memory", default="256Mi", help="the rank's memory_limit (default: 256Mi)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-peers", action="store_true", help="run only relit's finder")
    parser.add_argument("--json", type=Path, help="also write the results")
    options = parser.parse_args()

    finders = ["relit"] if options.no_peers else list(FINDERS)
    # Imports that the template makes do not count against the limit.
    peers = [] if options.no_peers else ["accelerate", "lightning"]
    compute = relit.Compute(cpus=1, memory_limit=options.memory, preload=["torch", "torch._dynamo", *peers])
    compute.distribute("pytorch")
    results = {model: measure(compute, model, finders) for model in options.models}

    target = f"{TARGET_SHARE:.0%} in {TARGET_PROBES} probes"
    rows = [["model (edge)", "finder", "probes", "size", "of the edge", "runs again", "seconds", target]]
    for model, result in results.items():
        for name, found in result["finders"].items():
            share = found["size"] / result["edge"]
            met = found["fits"] and found["probes"] <= TARGET_PROBES and share >= TARGET_SHARE
            figures = [
                str(found["probes"]),
                f"{found['size']:,}",
                f"{share:.1%}",
                "yes" if found["fits"] else "NO",
            ]
            verdict = ("met" if met else "MISSED") if name == "relit" else ""
            rows.append([f"{model} ({result['edge']:,})", name, *figures, f"{found['seconds']:.1f}", verdict])
    print(f"One rank with memory_limit={options.memory}, torch {torch.__version__}")
    print(report.table(rows))
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
