"""A Lightning `Trainer` that spans two workers, and starts no processes of its own."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import relit


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 8192), nn.ReLU(), nn.Linear(8192, 1))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2e-4)


def train(batch_size=32, steps=20, **options):
    trainer = lightning.Trainer(max_steps=steps, logger=False, enable_checkpointing=False, **options)
    inputs = torch.randn(batch_size * steps * trainer.world_size, 16)
    model = Regression()
    trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size))
    checksum = sum(weights.sum().item() for weights in model.parameters())
    return {
        "ranks": trainer.world_size,
        "loss": trainer.callback_metrics["loss"].item(),
        "checksum": checksum,
    }


if __name__ == "__main__":
    with relit.fn(train).to(relit.Compute(cpus=1).distribute("pytorch", workers=2)) as remote:
        print(remote())
