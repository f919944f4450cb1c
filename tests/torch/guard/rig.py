"""A small seeded model whose layers can be made to run out of memory, and its single-process reference."""

import dataclasses

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

LAYERS = 4
WIDTH = 16
#: So small that each layer's gradients are a bucket of their own.
BUCKET_MB = 0.001
KINDS = ["plain", "ddp", "fsdp"]
#: Where models and data are made. The GPU tests change it inside their ranks.
device = torch.device("cpu")


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


@dataclasses.dataclass
class Trap:
    """Raises at one layer for pieces of more than `limit` samples, or that hold the `poison` value."""

    limit: float = float("inf")
    layer: int = 0
    phase: str = "forward"
    poison: float | None = None
    fired: int = 0

    def set(self, limit, layer=0, phase="forward"):
        self.limit, self.layer, self.phase = limit, layer, phase

    def fire(self, *unused):
        self.fired += 1
        raise out_of_memory()

    def check(self, layer, inputs, hidden):
        poisoned = self.poison is not None and (inputs == self.poison).any()
        if layer == self.layer and (len(inputs) > self.limit or poisoned):
            if self.phase == "forward":
                self.fire()
            hidden.register_hook(self.fire)


class Net(nn.Module):
    def __init__(self, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 3)
        self.never_used = nn.Parameter(torch.ones(5))
        self.optional = nn.Parameter(torch.ones(WIDTH))
        self.checkpointing = checkpointing
        self.trap = Trap()
        self.to(device)

    def forward(self, inputs, *, optional=False, skip=None):
        hidden = inputs
        for number, layer in enumerate(self.layers):
            if number == skip:
                continue
            if self.checkpointing is not None and number:
                hidden = checkpoint(layer, hidden, use_reentrant=self.checkpointing == "reentrant")
            else:
                hidden = layer(hidden)
            self.trap.check(number, inputs, hidden)
        return self.head(hidden + self.optional if optional else hidden)


def wrap(net, kind, **options):
    if kind == "ddp":
        return DistributedDataParallel(net, bucket_cap_mb=BUCKET_MB, **options)
    if kind == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        options.setdefault(
            "mesh", init_device_mesh(next(net.parameters()).device.type, (dist.get_world_size(),))
        )
        for module in [*net.layers, net]:
            fully_shard(module, **options)
    return net


def guarded(kind, checkpointing=None, wrap_options=None, **options):
    from relit.torch import StepGuard

    net = Net(checkpointing)
    model = wrap(net, kind, **(wrap_options or {}))
    if kind == "plain":
        options.setdefault("bucket_cap_mb", BUCKET_MB)
    return net, model, StepGuard(model, **options)


def data(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(count, width, generator=generator).to(device) for width in (WIDTH, 3))


def loss_of(model, **keywords):
    return lambda piece: nn.functional.mse_loss(model(piece[0], **keywords).float(), piece[1])


def joined(batches):
    return tuple(torch.cat(field) for field in zip(*batches, strict=True))


def whole(tensor):
    return None if tensor is None else getattr(tensor, "full_tensor", tensor.clone)().detach().cpu()


def gradients_of(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


def weights_of(model):
    return [whole(parameter) for parameter in model.parameters()]


def reference(batches, **keywords):
    """The gradients and the loss of one unsplit pass over all the batches."""
    net = Net()
    loss = loss_of(net, **keywords)(joined(batches))
    loss.backward()
    return gradients_of(net), loss.item()


def assert_close(found, expected, tolerance=1e-5):
    assert [each is None for each in found] == [each is None for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def assert_same_on_all_ranks(tensors):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [None if each is None else each.tolist() for each in tensors])
    assert all(each == everyone[0] for each in everyone)


def assert_step(model, outcome, batches, tolerance=1e-5, **keywords):
    """The step left what one process would have got from `batches`, bit for bit the same on all ranks."""
    expected, loss = reference(batches, **keywords)
    found = gradients_of(model)
    assert_close(found, expected, tolerance)
    assert outcome.should_step
    assert outcome.samples == sum(len(inputs) for inputs, _ in batches)
    assert abs(outcome.loss - loss) <= tolerance * loss
    if dist.is_initialized():
        assert_same_on_all_ranks([*found, torch.tensor(outcome.loss, dtype=torch.float64)])


def count_all_reduces():
    """Returns a list that grows by one at each of this process's all-reduces."""
    calls, real = [], dist.all_reduce

    def all_reduce(tensor, *args, **kwargs):
        calls.append(tensor.numel())
        return real(tensor, *args, **kwargs)

    dist.all_reduce = all_reduce
    return calls
