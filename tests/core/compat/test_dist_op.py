"""DistOp: raw FP8 codes, reduced as numbers."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits
from torch.distributed import ReduceOp

from msamp import DistOp, Dtypes
from msamp._kernels import backends
from msamp.distributed import _stock

E4M3, E5M2 = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2
FLOAT8 = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


def codes(values, qtype=E4M3):
    return torch.tensor(values, dtype=torch.float32).to(FLOAT8[qtype]).view(torch.uint8)


def numbers(tensor, qtype=E4M3):
    return tensor.view(FLOAT8[qtype]).float()


def mine(*of_each_rank, qtype=E4M3):
    return codes(of_each_rank[dist.get_rank()], qtype)


def _examples():
    for dtype in (torch.uint8, torch.int8, torch.float8_e4m3fn):
        x = mine([5, 16], [8, 24]).view(dtype)
        assert DistOp.all_reduce(x, E4M3) is None
        assert numbers(x).tolist() == [13, 40]
    x = mine([-3], [-1])
    DistOp.all_reduce(x, E4M3, ReduceOp.MAX, async_op=True).wait()
    assert numbers(x).tolist() == [-1]
    x = mine([torch.inf, 57344], [1, 57344], qtype=E5M2)
    DistOp.all_reduce(x, E5M2)
    assert numbers(x, E5M2).tolist() == [torch.inf, 57344]


def test_codes_are_reduced_as_numbers(ranks):
    ranks(2).run(_examples)


def _random_codes(qtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = torch.randint(256, (size, 5001), dtype=torch.uint8)
    real, limit = numbers(everyone, qtype), torch.finfo(FLOAT8[qtype]).max
    results = {
        ReduceOp.SUM: sum(real),
        ReduceOp.AVG: sum(real) / size,
        ReduceOp.MAX: real.amax(dim=0),
        ReduceOp.MIN: real.amin(dim=0),
    }
    for op, result in results.items():
        expected = (
            result.clamp(-limit, limit).where(result.isfinite(), result).to(FLOAT8[qtype]).float()
        )
        x, y = everyone[rank].clone(), everyone[rank].clone()
        DistOp.all_reduce(x, qtype, op)
        torch.testing.assert_close(numbers(x, qtype), expected, rtol=0, atol=0, equal_nan=True)
        DistOp.reduce(y, qtype, 1, op, async_op=True).wait()
        assert_same_bits(y, x if rank == 1 else everyone[rank])


@pytest.mark.parametrize("qtype", FLOAT8, ids=str)
@pytest.mark.parametrize("nodes", [(0, 0), (0, 0, 0), (0, 0, 1, 1)], ids=["2", "3", "2x2"])
def test_results_are_rounded_once_saturate_and_keep_nan(ranks, nodes, qtype):
    ranks(nodes=nodes).run(_random_codes, qtype)


def _other_qtypes():
    x = torch.full((4000, 2), 1.001)
    DistOp.all_reduce(x, Dtypes.kfloat32)
    DistOp.all_reduce(x[:, 0], Dtypes.kfloat32)
    DistOp.reduce(x, Dtypes.kfloat32, dst=0)
    factors = torch.tensor([8, 4] if dist.get_rank() == 0 else [4, 2])
    assert_same_bits(x, torch.full((4000, 2), 1.001) * factors)


def test_other_qtypes_pass_through(ranks):
    ranks(2).run(_other_qtypes)


def summed_as_fp8():
    x = mine([5], [8])
    dist.all_reduce(x)
    return numbers(x).item() == 13


def _enabled():
    rank = dist.get_rank()
    DistOp.enable_fp8(E4M3)
    try:
        assert summed_as_fp8()
        x = mine([-3, 1], [-1, 2])
        dist.reduce(x, 1, ReduceOp.MIN, async_op=True).wait()
        assert numbers(x).tolist() == [-3, 1]
        share = codes([0])
        _stock.reduce_scatter(share, mine([5, 16], [8, 24]))
        assert numbers(share).item() == [13, 40][rank]
        dist.reduce_scatter(share, list(mine([2, 4], [4, 8]).split(1)), ReduceOp.AVG)
        assert numbers(share).item() == [3, 6][rank]
        pair = [mine([5], [8]), mine([16], [24])]
        with dist._coalescing_manager():
            for x in pair:
                dist.all_reduce(x)
        assert numbers(torch.cat(pair)).tolist() == [13, 40]

        others = torch.tensor([1000]), torch.tensor([1.001])
        for x in others:
            dist.all_reduce(x)
        assert [x.item() for x in others] == [2000, torch.tensor(2.002).item()]
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(summed_as_fp8()))
        thread.start()
        thread.join()
        assert elsewhere == [False]
    finally:
        DistOp.disable_fp8()
    assert not summed_as_fp8()
    DistOp.disable_fp8()


def test_enable_fp8_covers_byte_reductions_in_this_thread_only(ranks):
    ranks(2).run(_enabled)


def _nested():
    with DistOp.fp8(E4M3):
        with pytest.raises(KeyError), DistOp.fp8(E5M2):
            raise KeyError
        assert summed_as_fp8()
    assert not summed_as_fp8()


def test_the_context_manager_restores_the_state_after_an_exception(ranks):
    ranks(2).run(_nested)


def _bad_input():
    with pytest.raises(TypeError, match="float32"):
        DistOp.all_reduce(torch.ones(2), E4M3)
    with pytest.raises(TypeError, match=r"got torch\.float8_e5m2"):
        DistOp.all_reduce(torch.ones(2).to(torch.float8_e5m2), E4M3)
    with pytest.raises(ValueError, match="PRODUCT"):
        DistOp.all_reduce(codes([1]), E4M3, ReduceOp.PRODUCT)
    with pytest.raises(RuntimeError, match="kfloat16"):
        DistOp.enable_fp8(Dtypes.kfloat16)


def test_bad_input_is_named(ranks):
    ranks(2).run(_bad_input)


def test_load_dist_lib_says_how_to_build_a_missing_library(monkeypatch):
    DistOp.load_dist_lib()
    monkeypatch.delitem(sys.modules, "msamp._kernels.native")
    monkeypatch.setitem(sys.modules, "msamp._kernels._C", None)
    backends.load.cache_clear()
    with pytest.raises(ImportError, match="pip install"):
        DistOp.load_dist_lib()
