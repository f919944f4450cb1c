"""What these tests run on the ranks."""

import errno
import os
import socket
import time
from pathlib import Path

import relit


def run(function, *args):
    return function(*args)


def where():
    return os.environ["SLURM_JOB_ID"], socket.gethostname(), os.getpid()


def variables(*names):
    return [os.environ.get(name) for name in names]


def _may_open(number):
    """The testbed's GPUs have no driver, so one that the cgroup allows gives another error."""
    try:
        os.close(os.open(f"/run/gpu{number}", os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EPERM
    return True


def gpu():
    """The physical device that `cuda:LOCAL_RANK` would be: CUDA numbers those that it can open."""
    allowed = [number for number in range(6) if _may_open(number)]
    visible = [allowed[int(index)] for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    own = visible[int(os.environ["LOCAL_RANK"])]
    assert visible[int(os.environ["RANK"]) % len(visible)] == own
    assert str(own) in os.environ["SLURM_STEP_GPUS"].split(",")
    return socket.gethostname(), own, len(visible), len(allowed)


def fill_memory(spare_the_rank=False):
    if spare_the_rank:
        agent = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
        Path("/proc/self/oom_score_adj").write_text("0")
        Path(f"/proc/{agent}/oom_score_adj").write_text("1000")
    held = []
    while True:
        held.append(b"x" * (16 << 20))
        time.sleep(0.05 * spare_the_rank)


def wait_with(folder):
    Path(folder, f"waiting-{relit.context().rank}").touch()
    time.sleep(300)


def train(folder, path=None):
    """DDP that commits each step. The first attempt goes on until a fault, and the next for three steps."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.zeros_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    state = relit.torch.TrainState(model=model, optimizer=optimizer, step=0, path=path)
    began, first = state.step, relit.context().attempt == 0
    while first or state.step < began + 3:
        optimizer.zero_grad()
        (-model(torch.ones(1))).sum().backward()
        optimizer.step()
        state.step += 1
        if first and dist.get_rank() == 0:
            with Path(folder, "steps").open("a") as file:
                file.write(".")
        state.commit()
        time.sleep(0.05)
    state.close()
    dist.destroy_process_group()
    return {"began": began, "steps": state.step, "weight": model.module.weight.item(), "where": where()}
