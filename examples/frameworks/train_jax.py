"""Data parallelism over the devices of two JAX processes."""

import jax
import jax.numpy as jnp
import numpy

import relit


def loss_of(weights, batch):
    predictions = jax.nn.relu(batch @ weights[0]) @ weights[1]
    return jnp.mean((predictions - batch.mean(1)) ** 2)


def step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    gradients = jax.lax.pmean(gradients, "devices")
    return jax.tree.map(lambda old, gradient: old - 2e-4 * gradient, weights, gradients), loss


def train(batch_size=32, steps=20):
    jax.distributed.initialize()
    devices, same = jax.local_device_count(), numpy.random.default_rng(0)
    weights = [same.normal(0, 0.15, (16, 8192)), same.normal(0, 0.01, 8192)]
    weights = [numpy.stack([each] * devices) for each in weights]
    parallel_step = jax.pmap(step, "devices")

    for _ in range(steps):
        weights, losses = parallel_step(weights, numpy.random.randn(devices, batch_size, 16))
    loss, *own = (numpy.asarray(each.addressable_data(0)) for each in (losses, *weights))
    checksum = sum(float(each.sum()) for each in own)
    return {"ranks": jax.process_count(), "loss": loss.item(), "checksum": checksum}


if __name__ == "__main__":
    with relit.fn(train).to(relit.Compute(cpus=1).distribute("jax", workers=2)) as remote:
        print(remote())
