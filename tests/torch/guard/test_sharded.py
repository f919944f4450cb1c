"""What is particular to FSDP2."""

import pytest
import torch
import torch.distributed as dist

from relit.torch import StepGuard
from tests.torch.forked import new_group, run_ranks
from tests.torch.guard import rig


def changing_schedule():
    rank = dist.get_rank()
    net, model, guard = rig.guarded("fsdp")
    blank, calls, counts = guard.state_dict(), rig.count_all_reduces(), []
    for step, skip in enumerate([None, None, None, 2, 2, 2, None]):
        model.zero_grad()
        guard.load_state_dict(blank)
        net.trap.set(2 if rank and step in (3, 6) else 4, layer=1)
        batches = [rig.data(step + each, 4) for each in range(2)]
        with torch.no_grad():
            model(batches[0][0][:1])  # an evaluation leaves the root's parameters gathered
        calls.clear()
        outcome = guard.backward(rig.loss_of(model, skip=skip), batches[rank])
        counts.append(len(calls))
        rig.assert_step(model, outcome, batches, skip=skip)
    return net.trap.fired > 0, counts


def test_a_schedule_is_learned_and_may_change_in_the_step_that_faults():
    (healthy_fired, counts), (struck_fired, _) = run_ranks(changing_schedule, 2)
    assert (healthy_fired, struck_fired) == (False, True)
    assert counts[2] == counts[5] == 3 < counts[0]


def different_layers():
    _, model, guard = rig.guarded("fsdp")
    with pytest.raises(RuntimeError, match="ran different fully_shard modules"):
        guard.backward(rig.loss_of(model, skip=dist.get_rank()), rig.data(0, 4))


def test_ranks_that_run_different_layers_all_raise():
    run_ranks(different_layers, 2)


def low_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    net, model, guard = rig.guarded("fsdp", wrap_options={"mp_policy": policy})
    net.trap.set(2, layer=1, phase="backward")
    batches = [rig.data(0, 7), rig.data(1, 0)]
    rig.assert_step(model, guard.backward(rig.loss_of(model), batches[dist.get_rank()]), batches, 5e-2)
    return net.trap.fired


def test_fsdps_own_mixed_precision():
    assert run_ranks(low_precision, 2) == [3, 0]


def kept_past_its_group():
    _, model, kept = rig.guarded("fsdp")
    kept.backward(rig.loss_of(model), rig.data(0, 2))
    new_group()
    for guard in (kept, StepGuard(model)):
        with pytest.raises(RuntimeError, match="Build the model and its StepGuard again"):
            guard.backward(rig.loss_of(model), rig.data(0, 2))


def test_a_model_kept_past_its_group_says_to_build_it_again():
    run_ranks(kept_past_its_group, 2)


def refusals():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (4,))
    net = rig.Net()
    fully_shard(net.layers[0], mesh=mesh)
    with pytest.raises(ValueError, match="applied to the root"):
        StepGuard(net)
    net = rig.Net()
    with pytest.raises(ValueError, match="told to ignore optional"):
        StepGuard(fully_shard(net, mesh=mesh, ignored_params={net.optional}))
    with pytest.raises(ValueError, match="True or False"):
        rig.guarded("fsdp", wrap_options={"reshard_after_forward": 2})


def test_layouts_that_could_hang_are_refused():
    run_ranks(refusals, 4)
