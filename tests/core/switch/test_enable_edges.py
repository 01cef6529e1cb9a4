"""`msamp.enable` where the model's hooks are skipped, or its wrapper is shared or changed."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, assert_same_bits, normal
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import msamp


class _Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(64, 64), nn.Linear(64, 64))

    def loss(self, x):
        return self[1](self[0](x))


def _compressed_in_step(model, call=None):
    """Return the bytes that were compressed in one step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.zero_grad()
    with msamp.audit() as report:
        (call or model)(normal(2, 64, seed=dist.get_rank())).sum().backward()
    optimizer.step()
    return report.as_dict()["compressed_bytes"]


def _frozen_for_a_while():
    for disables in (False, True):
        handle = msamp.enable(model := _Model())
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        model[0].requires_grad_(False)
        assert _compressed_in_step(ddp)
        disables and handle.disable()
        assert bool(ddp._comm_hooks) != disables
        assert not model[0].weight.requires_grad
        model[0].requires_grad_(True)
        assert bool(_compressed_in_step(ddp)) != disables
        assert_replicated(model[0].weight.grad)


def test_a_layer_that_is_frozen_for_a_while_is_still_reduced(ranks):
    ranks(2).run(_frozen_for_a_while)


def _static_graph():
    gradients = []
    for switches in (False, True):
        ddp = DistributedDataParallel(model := _Model(), static_graph=True)
        handle = switches and msamp.enable(model)
        for _ in range(3):
            ddp(normal(2, 64)).sum().backward()
            ddp.zero_grad()
        handle and handle.disable()
        with ddp.no_sync():
            ddp(normal(2, 64, seed=dist.get_rank())).sum().backward()
        ddp(normal(2, 64, seed=5)).sum().backward()
        gradients.append(model[0].weight.grad)
    assert_same_bits(*gradients)


def test_a_static_graph_accumulates_right_after_disable(ranks):
    ranks(2).run(_static_graph)


def _reparametrized():
    warnings.filterwarnings("ignore", ".*weight_norm")
    changes = parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm
    for change, wrap in itertools.product(changes, (DistributedDataParallel, fully_shard)):
        handle = msamp.enable(model := _Model(), exclude="0.weight")
        change(model[0])
        decisions = msamp.decisions(wrap(model))
        why = {name: each.gradient for name, each in decisions.items() if "weight" in name}
        assert why.pop("1.weight" if wrap is fully_shard else "module.1.weight") is None
        assert set(why.values()) == {"excluded"}
        handle.disable()


def test_an_exclusion_follows_a_weight_into_its_parametrization(ranks):
    ranks(2).run(_reparametrized)


def _skipped_hooks():
    warnings.filterwarnings("error", "msamp")
    msamp.enable(model := _Model())
    register_fsdp_forward_method(fully_shard(model), "loss")
    assert [_compressed_in_step(model, model.loss) for _ in range(2)][-1]
    for wrap in (fully_shard, DistributedDataParallel) * 2:  # The second time, the graph is cached.
        msamp.enable(model := _Model())
        model = wrap(copy.deepcopy(model))
        model.compile(backend="eager")
        assert [_compressed_in_step(model) for _ in range(2)][-1]
    torch._dynamo.reset()


def test_a_wrapper_is_found_after_one_step_if_the_hook_is_skipped(ranks):
    ranks(2).run(_skipped_hooks)


def _two_models_in_one_wrapper():
    warnings.filterwarnings("error", "msamp")
    for rounded in (0, 1):
        model = _Model()
        handles = [msamp.enable(part, gradients=i == rounded) for i, part in enumerate(model)]
        ddp = DistributedDataParallel(model)
        for _ in range(2):
            assert 4096 < _compressed_in_step(ddp) < 2 * 4096
            assert msamp.decisions(model)[f"{rounded}.weight"].gradient is None
            handles[1 - rounded].disable()


def test_each_part_of_a_wrapper_follows_its_own_switch(ranks):
    ranks(2).run(_two_models_in_one_wrapper)


def _lazy_and_hooked():
    msamp.enable(nn.LazyLinear(4))
    ddp = DistributedDataParallel(_Model())
    ddp.register_comm_hook(msamp.ddp.FP8HookState(), msamp.ddp.fp8_compress_hook)
    with pytest.warns(UserWarning, match="still rounded"):
        msamp.enable(ddp).disable()


def test_lazy_layers_are_taken_and_the_users_hook_is_named(ranks):
    ranks(2).run(_lazy_and_hooked)
