"""A ResNet `vision_learner`: `lr_find`, then `fine_tune` under `distrib_ctx`, as two ranks of one worker.

On a Slurm login node, run it with RELIT_BACKEND=slurm.
"""

import tempfile

import fastai.distributed  # noqa: F401 - it adds distrib_ctx to Learner
import numpy
import torch
from fastai.vision import all as vision

import relit


def pictures(batch_size, steps, size):
    """Light and dark noise, to be told apart."""

    def draw(number):
        pixels = numpy.random.default_rng(number).integers(0, 128, (size, size, 3)) + 127 * (number % 2)
        return vision.PILImage.create(pixels.astype("uint8"))

    block = vision.DataBlock(
        blocks=(vision.ImageBlock, vision.CategoryBlock),
        get_x=draw,
        get_y=lambda number: ("dark", "light")[number % 2],
        splitter=vision.IndexSplitter(range(4)),
    )
    numbers = range(4 + batch_size * steps * vision.num_distrib())
    return block.dataloaders(list(numbers), bs=batch_size, num_workers=0)


def train(batch_size=4, steps=2, size=32, rate=None):
    with tempfile.TemporaryDirectory() as folder:
        learner = vision.vision_learner(pictures(batch_size, steps, size), "resnet18.a1_in1k", path=folder)
        rate = rate or learner.lr_find(num_it=16, end_lr=0.1, show_plot=False).valley
    with learner.distrib_ctx(sync_bn=torch.cuda.is_available()):
        learner.fine_tune(1, rate)
    checksum = sum(weights.sum().item() for weights in learner.model.parameters())
    return {
        "ranks": torch.distributed.get_world_size(),
        "loss": learner.final_record[0],
        "checksum": checksum,
    }


if __name__ == "__main__":
    with relit.fn(train).to(relit.Compute(cpus=2).distribute("pytorch", num_proc=2)) as remote:
        print(remote())
