"""Imported by the template: the libraries that Horovod was built for."""

import importlib
import importlib.util
from pathlib import Path

import horovod

from relit.frameworks.pytorch.framework import PyTorch
from relit.frameworks.tensorflow.framework import TensorFlow

for _binding, _framework in (("torch", PyTorch), ("tensorflow", TensorFlow)):
    if any(Path(horovod.__file__).with_name(_binding).glob("mpi_lib*")) and importlib.util.find_spec(
        _binding
    ):
        for _module in _framework.preload:
            importlib.import_module(_module)
