"""TensorDist: buckets of plain and scaled tensors."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, assert_same_bits, error, normal
from schedules import schedule
from torch.distributed import ReduceOp

import msamp
from msamp import Dtypes, ScalingMeta, TensorDist, cast, quantize

E4M3 = Dtypes.kfloat8_e4m3
each_layout = pytest.mark.parametrize(
    "nodes", [(0, 0), (0, 0, 0), (0, 0, 1, 1)], ids=["2", "3", "2x2"]
)


def calls():
    return sum(traffic["calls"] for traffic in msamp.stats().values())


def test_without_a_process_group_nothing_happens():
    x, scaled = torch.ones(3), cast(torch.ones(3), E4M3)
    for tensors in (x, [x, None, scaled], [], None):
        TensorDist.broadcast(tensors, 0)
        TensorDist.all_reduce_sum(tensors)
    assert x.tolist() == scaled.float().tolist() == [1, 1, 1]


def plain(rank):
    base = normal(6, 5, seed=rank)
    return [
        base[:, 1],
        torch.nn.Parameter(normal(3000, seed=rank)),
        normal(seed=rank),
        torch.empty(0),
        normal(7, seed=rank, dtype=torch.bfloat16),
        torch.tensor([10**15 + rank]),
    ]


def _plain():
    rank, size = dist.get_rank(), dist.get_world_size()
    tensors = plain(rank)
    addresses = [x.data_ptr() for x in tensors]
    TensorDist.all_reduce_sum([None, *tensors, tensors[1]])
    assert calls() == 3  # One for each dtype.
    for x, *inputs in zip(tensors, *map(plain, range(size)), strict=True):
        wide = torch.int64 if x.dtype == torch.int64 else torch.float64
        rtol = 0.02 if x.dtype == torch.bfloat16 else 0
        torch.testing.assert_close(
            x.to(wide), sum(y.to(wide) for y in inputs), rtol=rtol, atol=1e-6
        )
    assert [x.data_ptr() for x in tensors] == addresses
    assert_same_bits(tensors[0]._base[:, 0].clone(), normal(6, 5, seed=rank)[:, 0].clone())

    tensors = plain(rank)
    TensorDist.broadcast(iter(tensors), src=1)
    for x, expected in zip(tensors, plain(1), strict=True):
        assert_same_bits(x.clone(), expected.clone())
    x = torch.tensor([float(rank)])
    TensorDist.all_reduce_avg(x)
    TensorDist.all_reduce_avg([])
    assert x.item() == (size - 1) / 2


@each_layout
def test_plain_tensors_are_exact_and_written_in_place(ranks, nodes):
    ranks(nodes=nodes).run(_plain)


def _buckets():
    counts = []
    for make in (torch.clone, lambda x: cast(x, E4M3)):
        for bucket_size in (TensorDist.ALL_REDUCE_BUCKET_SIZE, 4000):
            msamp.reset_stats()
            tensors = [make(torch.ones(10)) for _ in range(1000)]
            TensorDist.all_reduce_sum(tensors, bucket_size)
            TensorDist.broadcast(tensors, 0, bucket_size)
            assert all(x.float().tolist() == [2] * 10 for x in tensors)
            counts.append(calls() // 2)
    return counts


def test_buckets_count_bytes_and_cost_one_exchange_each(ranks):
    assert ranks(2).run(_buckets)[0] == [1, 10, 1, 3]


def _sharing():
    tied = torch.ones(100)
    TensorDist.all_reduce_sum([tied.detach(), torch.ones(100), tied.detach()], bucket_size=400)
    one = torch.ones(())
    codes = torch.tensor([[1.0], [256.0]]).to(torch.float8_e4m3fn).view(torch.uint8)
    scaled = [msamp.ScalingTensor(row, ScalingMeta(E4M3, scale_inv=one)) for row in codes]
    TensorDist.all_reduce_sum(scaled)
    return tied.unique().tolist(), [x.float().item() for x in scaled]


def test_tensors_may_share_their_memory_or_start_from_one_scale(ranks):
    assert ranks(2).run(_sharing)[0] == ([2], [2, 512])


def _broadcast_meta():
    def scaled(rank):
        meta = ScalingMeta(E4M3, window_size=2)
        cast(torch.tensor([100.0 * (rank + 1)]), E4M3, meta)
        x = normal(301, seed=rank)
        return [cast(x, E4M3, meta), quantize(x), cast(x * 9**rank, Dtypes.kfloat16)]

    tensors = scaled(dist.get_rank())
    views = [x.meta.scale_inv.view(-1) for x in tensors]
    TensorDist.broadcast(tensors, src=1)
    for x, view, expected in zip(tensors, views, scaled(1), strict=True):
        assert_same_bits(x.value, expected.value)
        assert_same_bits(view, expected.meta.scale_inv.view(-1))
        assert_same_bits(x.meta.scale, expected.meta.scale)
        assert_same_bits(x.meta.amax, expected.meta.amax)


@each_layout
def test_broadcast_carries_the_whole_meta(ranks, nodes):
    ranks(nodes=nodes).run(_broadcast_meta)


MAKERS = {
    "e4m3": (lambda x: cast(x, E4M3), 0.03),
    "blocks": (quantize, 0.03),
    "float16": (lambda x: cast(x, Dtypes.kfloat16), 3e-4),
}


def _scales_differ(kind):
    rank, size = dist.get_rank(), dist.get_world_size()
    make, bound = MAKERS[kind]
    ops = {ReduceOp.SUM: torch.sum, ReduceOp.AVG: torch.mean, ReduceOp.MAX: torch.amax}
    for op, reduce in ops.items():
        everyone = [[make(normal(n, seed=r) * 3**r / n) for r in range(size)] for n in (5001, 300)]
        expected = [reduce(torch.stack([x.float() for x in xs]), dim=0) for xs in everyone]
        tensors = [xs[rank] for xs in everyone]
        with schedule(lane_bytes=4000):
            TensorDist.all_reduce(tensors, op)
        for x, right in zip(tensors, expected, strict=True):
            assert error(x.float(), right) < bound
            assert_replicated(x.float())
    spoiled, clean = make(torch.tensor([torch.inf if rank else 1.0] * 9)), make(torch.ones(9))
    TensorDist.all_reduce_sum([spoiled, clean])
    assert spoiled.has_inf_or_nan()
    assert not clean.has_inf_or_nan()


@each_layout
@pytest.mark.parametrize("kind", MAKERS)
def test_scaled_tensors_are_rounded_once_when_the_ranks_scales_differ(ranks, nodes, kind):
    ranks(nodes=nodes).run(_scales_differ, kind)


def _at_the_limit():
    total, mean = (cast(torch.full((100,), 448.0), E4M3) for _ in range(2))
    TensorDist.all_reduce_sum(total)
    TensorDist.all_reduce_avg(mean)
    return total.float().unique().tolist(), mean.float().unique().tolist()


def test_eight_ranks_at_448_rescale_rather_than_saturate(ranks):
    assert ranks(8).run(_at_the_limit) == [([3584], [448])] * 8


def _bad_input():
    x = torch.ones(3)
    with pytest.raises(TypeError, match=r"e4m3.*e5m2"):
        TensorDist.all_reduce_sum([x, cast(x, E4M3), cast(x, Dtypes.kfloat8_e5m2)])
    with pytest.raises(TypeError, match="str"):
        TensorDist.broadcast([x, "weight"], 0)
    with pytest.raises(ValueError, match="int64"):
        TensorDist.all_reduce_avg([x, x.long()])
    with pytest.raises(ValueError, match="expanded"):
        TensorDist.all_reduce_sum([x, x.half().expand(2, 3)])
    with pytest.raises(ValueError, match="bucket_size"):
        TensorDist.all_reduce_sum(x, 0)
    assert not calls()


def test_bad_input_fails_before_the_first_bucket_is_sent(ranks):
    ranks(2).run(_bad_input)
