"""NVML's answers, where not every device is in order."""

import types

import pynvml
import pytest

from relit.spec.placement import Gpu
from relit.system import gpus


@pytest.fixture(autouse=True)
def _nvml(monkeypatch):
    """Four devices: the first is forbidden, the third is lost, and the last has no compute mode."""
    uuids = [f"GPU-{digit * 8}" for digit in "0123"]

    def unless(errors, answer):
        def call(key):
            if key in errors:
                raise pynvml.NVMLError(errors[key])
            return answer(key)

        return call

    closed = {0: pynvml.NVML_ERROR_NO_PERMISSION, 2: pynvml.NVML_ERROR_GPU_IS_LOST}
    for name, call in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(uuids),
        "DeviceGetHandleByIndex": unless(closed, int),
        "DeviceGetHandleByUUID": uuids.index,
        "DeviceGetUUID": uuids.__getitem__,
        "DeviceGetComputeMode": unless({3: pynvml.NVML_ERROR_NOT_SUPPORTED}, lambda _: 3),
        "DeviceGetMemoryInfo": lambda handle: types.SimpleNamespace(used=handle * 100),
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)


def test_a_device_that_cannot_be_opened_has_no_number():
    assert gpus.installed() == [Gpu("0", "GPU-11111111", exclusive=True), Gpu("1", "GPU-33333333")]


def test_memory_is_read_from_the_device_that_cuda_would_choose():
    assert [gpus.used_bytes(each) for each in ("0", "1", "GPU-33", "2")] == [100, 300, 300, None]
