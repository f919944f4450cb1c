"""What the tests run on ranks, and the Computes for it."""

import os
import time

import relit


def compute(workers, *, min_workers=None, ray=None, **keywords):
    compute = relit.Compute(**{"cpus": 0.25, **keywords}, backend=relit.Ray(**(ray or {})))
    return compute.distribute("spmd", workers=workers, min_workers=min_workers)


def place():
    """The node as its own processes know it, and the GPU that `cuda:LOCAL_RANK` would be."""
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    local_rank, rank = int(os.environ["LOCAL_RANK"]), int(os.environ["RANK"])
    assert local_rank == rank % len(visible)
    return os.environ["RELIT_TEST_RAY_NODE"], visible[local_rank]


def eat_memory(most_bytes):
    eaten = []
    while len(eaten) << 26 < most_bytes:
        eaten.append(b"x" * (1 << 26))
        time.sleep(0.01)
    time.sleep(30)
