"""Imported by the template. TensorFlow imports Keras on first use, which would cost each fork seconds."""

import contextlib

import tensorflow

with contextlib.suppress(ImportError):
    _ = tensorflow.keras.Model
