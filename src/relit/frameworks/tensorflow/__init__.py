"""TensorFlow's `MultiWorkerMirroredStrategy`."""
