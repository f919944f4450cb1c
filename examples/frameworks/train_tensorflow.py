"""Keras under `MultiWorkerMirroredStrategy`, which needs Keras 2: the package `tf-keras`."""

import numpy
import tensorflow as tf

import relit

KERAS_2 = {"TF_USE_LEGACY_KERAS": "1"}


def train(batch_size=32, steps=20):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        layers = tf.keras.layers
        model = tf.keras.Sequential([layers.Input([16]), layers.Dense(8192, "relu"), layers.Dense(1)])
        model.compile(tf.keras.optimizers.SGD(1e-2), "mse")

    def own_batches(context):
        inputs = numpy.random.randn(batch_size * steps, 16).astype("float32")
        return tf.data.Dataset.from_tensor_slices((inputs, inputs.mean(1))).batch(batch_size)

    batches = strategy.distribute_datasets_from_function(own_batches)
    history = model.fit(batches, steps_per_epoch=steps, verbose=0).history
    checksum = sum(float(weights.sum()) for weights in model.get_weights())
    return {"ranks": strategy.num_replicas_in_sync, "loss": history["loss"][-1], "checksum": checksum}


if __name__ == "__main__":
    compute = relit.Compute(cpus=1, env_vars=KERAS_2).distribute("tensorflow", workers=2)
    with relit.fn(train).to(compute) as remote:
        print(remote())
