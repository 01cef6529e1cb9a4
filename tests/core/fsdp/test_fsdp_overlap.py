"""On the CPU, FSDP2's backward goes on while a unit's gradients are on the link."""

from unittest import mock

import fsdp_runs as runs
import pytest
import torch
from checks import assert_same_bits
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from msamp._wire.running.work import Work
from msamp.fsdp._fsdp2_internals import ShardedUnit


def gradients(model):
    return torch.cat([p.grad.to_local().flatten() for p in model.parameters()])


def _late_or_not(dtype):
    def accumulated():
        model = runs.shard(runs.gpt(), 2, mp_policy=MixedPrecisionPolicy(dtype))
        order.clear()
        model.blocks[0].register_full_backward_hook(lambda *_: order.append("computed"))
        for step in range(2):
            model(runs.batch(step)).backward()
        return gradients(model)

    def note(work, *timeout):
        order.extend(["waited"] * (work.name == "fsdp.reduce_scatter"))
        return wait(work, *timeout)

    order, wait = [], Work.wait
    with mock.patch.object(Work, "wait", note):
        late, first = accumulated(), order[0]
        with mock.patch.object(ShardedUnit, "only_stores_gradients", False):
            assert_same_bits(late, accumulated() + 0.0)
    assert (first, order[0]) == ("computed", "waited")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_unit_computes_before_the_last_ones_reduction_is_waited_for(ranks, dtype):
    ranks(3).run(_late_or_not, dtype)


def _hooks():
    model, seen = runs.shard(runs.gpt(), 2), {}
    for parameter in model.blocks[1].parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: seen.update({p: p.grad.clone()}))
    model(runs.batch(0)).backward()
    assert seen
    for parameter, gradient in seen.items():
        assert_same_bits(gradient.to_local(), parameter.grad.to_local())


def test_a_hook_on_a_gradient_sees_its_final_value(ranks):
    ranks(2).run(_hooks)


def _failed_backward():
    def after_a_failure():
        model = runs.shard(runs.gpt(), 2)
        hook = model.blocks[0].register_full_backward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(runs.batch(0)).backward()
        hook.remove()
        model.reset_iter_state()
        model.zero_grad(set_to_none=False)
        model(runs.batch(1)).backward()
        return gradients(model)

    late = after_a_failure()
    with mock.patch.object(ShardedUnit, "only_stores_gradients", False):
        assert_same_bits(late, after_a_failure() + 0.0)


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="FSDP cannot go on")
def test_a_failed_backwards_gradients_do_not_come_back(ranks):
    ranks(2).run(_failed_backward)
