"""A `TorchTrainer` under a `Tuner`, in a Ray cluster that relit starts on two workers."""

import os
import tempfile

import ray
import ray.train.torch
import ray.tune

import relit


def loop(config):
    import torch
    from torch import nn

    model = ray.train.torch.prepare_model(nn.Sequential(nn.Linear(16, 8192), nn.ReLU(), nn.Linear(8192, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["rate"])
    for _ in range(config["steps"]):
        batch = torch.randn(config["batch_size"], 16)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.mean(1, keepdim=True))
        loss.backward()
        optimizer.step()

    ranks = torch.distributed.get_world_size()
    checksum = sum(weights.sum().item() for weights in model.parameters())
    results = [None] * ranks
    torch.distributed.all_gather_object(results, {"ranks": ranks, "loss": loss.item(), "checksum": checksum})
    # Ray Train keeps only the metrics that come with a checkpoint.
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), os.path.join(folder, "model.pt"))
        ray.train.report({"results": results}, ray.train.Checkpoint.from_directory(folder))


def train(batch_size=32, steps=20, rate=2e-4, loop=loop):
    # With workers on several hosts, storage_path must be one that they share.
    with tempfile.TemporaryDirectory() as folder:
        trainer = ray.train.torch.TorchTrainer(
            loop,
            train_loop_config={"batch_size": batch_size, "steps": steps, "rate": rate},
            scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
            run_config=ray.train.RunConfig(storage_path=folder),
        )
        return trainer.fit().metrics["results"]


def trial(config):
    results = train(**config)
    ray.tune.report({"loss": results[0]["loss"], "results": results})


def tune(rates=(2e-4,)):
    ray.init(address="auto")
    with tempfile.TemporaryDirectory() as folder:
        tuner = ray.tune.Tuner(
            trial,
            param_space={"rate": ray.tune.grid_search(rates)},
            tune_config=ray.tune.TuneConfig(max_concurrent_trials=1),
            run_config=ray.tune.RunConfig(storage_path=folder),
        )
        return tuner.fit().get_best_result("loss", "min").metrics["results"]


if __name__ == "__main__":
    with relit.fn(tune).to(relit.Compute(cpus=2).distribute("ray", workers=2)) as remote:
        print(remote())
