"""Each mapping against Megatron's own, forward and backward."""

import inspect

import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, TWO_ROUNDINGS, assert_same_bits, error, normal, of_each_rank
from megatron_runs import layout

import msamp
import msamp_megatron
from msamp_megatron import mappings

# Each mapping's arguments after the input, and the bound on its error forward and backward.
CASES = [
    ("copy_to_tensor_model_parallel_region", (), 0, TWO_ROUNDINGS),
    ("reduce_from_tensor_model_parallel_region", (), TWO_ROUNDINGS, 0),
    ("scatter_to_tensor_model_parallel_region", (), 0, ONE_ROUNDING),
    ("gather_from_tensor_model_parallel_region", (), ONE_ROUNDING, 0),
    ("all_gather_last_dim_from_tensor_parallel_region", (), ONE_ROUNDING, ONE_ROUNDING),
    ("reduce_scatter_last_dim_to_tensor_parallel_region", (), ONE_ROUNDING, ONE_ROUNDING),
    ("scatter_to_sequence_parallel_region", (), 0, ONE_ROUNDING),
    ("gather_from_sequence_parallel_region", (), ONE_ROUNDING, ONE_ROUNDING),
    ("gather_from_sequence_parallel_region", (False,), ONE_ROUNDING, 0),
    ("gather_from_sequence_parallel_region", (True, None, None, True), ONE_ROUNDING, ONE_ROUNDING),
    ("reduce_scatter_to_sequence_parallel_region", (), ONE_ROUNDING, ONE_ROUNDING),
    ("reduce_scatter_to_sequence_parallel_region", (None, [12] * 2), ONE_ROUNDING, ONE_ROUNDING),
    ("all_to_all_sp2hp", (), ONE_ROUNDING, ONE_ROUNDING),
    ("all_to_all_hp2sp", (), ONE_ROUNDING, ONE_ROUNDING),
    ("all_to_all", (), ONE_ROUNDING, ONE_ROUNDING),
]


def _megatron():
    from megatron.core.tensor_parallel import mappings

    return mappings


def _both_ways(module, name, arguments, dtype, **keywords):
    rank = dist.get_rank()
    x = normal(24, 2, 256, seed=rank, dtype=dtype).requires_grad_()
    if name == "all_to_all":
        group = _default_group()
        sent, received = [8, 16], [[8, 8], [16, 16]][group.rank()]
        output = module.all_to_all(group, x.clone(), received, sent, **keywords)
    else:
        output = getattr(module, name)(x.clone(), *arguments, **keywords)
    result = output.detach().clone()
    output.backward(normal(*output.shape, seed=10 + rank, dtype=dtype))
    return result, x.grad.clone()


def _default_group():
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group()


def _against_megatron(name, arguments, bounds):
    with layout(tp=2):  # Of four ranks, so that the default group is not the world.
        for dtype in (torch.float32, torch.bfloat16):
            expected = _both_ways(_megatron(), name, arguments, dtype)
            msamp.reset_stats()
            exact = _both_ways(mappings, name, arguments, dtype, recipe=None)
            assert msamp.stats() == {}
            fp8 = _both_ways(mappings, name, arguments, dtype)
            for theirs, ours, rounded, bound in zip(expected, exact, fp8, bounds, strict=True):
                assert_same_bits(ours, theirs)
                assert (rounded.shape, rounded.dtype) == (theirs.shape, dtype)
                assert bound / 2 <= error(rounded, theirs) <= bound
            traffic = msamp.stats()["megatron_mappings"]
            assert 0 < traffic["bytes_sent"] <= 0.52 * traffic["bytes_if_exact"]


@pytest.mark.parametrize(("name", "arguments", "forward", "backward"), CASES)
def test_a_mapping_matches_megatrons(ranks, name, arguments, forward, backward):
    ranks(4).run(_against_megatron, name, arguments, (forward, backward))


def test_every_mapping_has_megatrons_signature():
    theirs = {
        name: function
        for name, function in inspect.getmembers(_megatron(), inspect.isfunction)
        if function.__module__ == _megatron().__name__ and not name.startswith(("_", "async_"))
    }
    assert sorted(theirs) == mappings.__all__ == sorted({case[0] for case in CASES})
    for name, function in theirs.items():
        *ours, recipe = inspect.signature(getattr(msamp_megatron, name)).parameters.values()
        expected = inspect.signature(function).parameters.values()
        newer = {"ordered", "use_nccl_stream"} - {p.name for p in expected}
        ours = [p for p in ours if p.name not in newer]
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in expected]
        assert (recipe.name, recipe.default) == ("recipe", msamp.Recipe())


def _ordered():
    group, inputs = dist.group.WORLD, of_each_rank(32, 256)
    x, total = inputs[dist.get_rank()], sum(inputs)
    whole = mappings.reduce_from_tensor_model_parallel_region(x, group, ordered=True)
    share = mappings.reduce_scatter_to_sequence_parallel_region(x, group, ordered=True)
    assert_same_bits(whole, total)
    assert_same_bits(share, total.chunk(4)[dist.get_rank()])


def test_an_ordered_sum_is_exact_and_in_rank_order(ranks):
    ranks(4).run(_ordered)


def _uneven_without_stand_ins():
    rank, group, sizes = dist.get_rank(), dist.group.WORLD, [16, 0, 40, 24]
    whole = normal(256, sum(sizes)).t()
    own = whole.split(sizes)[rank].detach().requires_grad_()
    gathered = mappings.gather_from_sequence_parallel_region(own, True, group, sizes)
    gathered.backward(whole)
    assert 0.01 < error(gathered, whole) < ONE_ROUNDING
    assert error(own.grad, 4 * own) < ONE_ROUNDING
    total = mappings.reduce_from_tensor_model_parallel_region(whole, group)
    assert error(total, 4 * whole) < TWO_ROUNDINGS
    assert_same_bits(whole.contiguous(), normal(256, sum(sizes)).t().contiguous())


def test_uneven_and_strided_inputs_work_without_cpu_mode(ranks):
    ranks(4).run(_uneven_without_stand_ins)


def _bad_input():
    x, group = torch.ones(6, 4), dist.group.WORLD
    with pytest.raises(RuntimeError, match="initialize_model_parallel"):
        mappings.copy_to_tensor_model_parallel_region(x)
    with pytest.raises(TypeError, match="pass it as group="):
        mappings.gather_from_sequence_parallel_region(x, group)
    with pytest.raises(ValueError, match=r"divide among 4 ranks, but got shape \(6, 4\)"):
        mappings.reduce_scatter_to_sequence_parallel_region(x, group)
    with pytest.raises(ValueError, match="add up to 6"):
        mappings.all_to_all(group, x, [1] * 4, [1] * 4)
    with pytest.raises(ValueError, match="with 6 for rank"):
        mappings.gather_from_sequence_parallel_region(x, True, group, [1] * 4)
    with pytest.raises(TypeError, match="Recipe"):
        mappings.copy_to_tensor_model_parallel_region(x, group, recipe="e4m3")
    assert msamp.stats() == {}


def test_bad_input_fails_before_anything_is_sent(ranks):
    ranks(4).run(_bad_input)
