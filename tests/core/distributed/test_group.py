"""FP8Group under torch.distributed's own functions, and the list collectives behind it."""

import copy

import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_replicated, assert_same_bits, error, normal, of_each_rank
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh

import msamp
from msamp._wire.running import channel
from msamp.distributed import FP8Group, _stock, sharded

each_layout = pytest.mark.parametrize(
    "nodes", [(0, 0), (0, 0, 0), (0, 0, 1, 1)], ids=["2", "3", "2x2"]
)


def assert_fp8(got, expected):
    got = torch.cat(list(got)) if isinstance(got, list | tuple) else got
    assert 0.01 < error(got, expected) < TWO_ROUNDINGS


def _fp8_calls():
    rank, size, group = dist.get_rank(), dist.get_world_size(), FP8Group(None, kind="mine")
    inputs = of_each_rank(size * 2100)
    x, total, joined = inputs[rank], sum(inputs), torch.cat(inputs)
    share, mixed = total.chunk(size)[rank], torch.cat([y.chunk(size)[rank] for y in inputs])

    dist.all_reduce(out := x.clone(), ReduceOp.AVG, group)
    assert_fp8(out, total / size)
    dist.reduce(out := x.clone(), 1, group=group, async_op=True).get_future().wait()
    assert_fp8(out, total) if rank == 1 else assert_same_bits(out, x)
    for call, input_, expected in [
        (_stock.all_gather, x, joined),
        (_stock.reduce_scatter, x, share),
        (dist.all_to_all_single, x, mixed),
    ]:
        call(out := torch.zeros_like(expected), input_, group=group)
        assert_fp8(out, expected)
    dist.all_gather(out := list(torch.zeros_like(joined).chunk(size)), x, group)
    assert_fp8(out, joined)
    dist.reduce_scatter(out := torch.zeros_like(share), list(x.chunk(size)), group=group)
    assert_fp8(out, share)
    dist.all_to_all(out := list(torch.zeros_like(x).chunk(size)), list(x.chunk(size)), group)
    assert_fp8(out, mixed)

    for expected, call in [
        (total, lambda out, factor: dist.all_reduce(out.copy_(x * factor), group=group)),
        (joined, lambda out, factor: _stock.all_gather(out, x * factor, group=group)),
        (share, lambda out, factor: _stock.reduce_scatter(out, x * factor, group=group)),
    ]:
        outs = torch.zeros(2, len(expected))
        with dist._coalescing_manager(group, async_ops=True) as works:
            call(outs[0], 1)
            call(outs[1], -3)
        works.wait()
        assert_fp8(outs, torch.stack([expected, -3 * expected]))
    assert list(msamp.stats()) == ["mine"]
    assert msamp.stats()["mine"]["exact"].keys() <= {"inside a fast domain"}


@each_layout
def test_sums_gathers_and_all_to_alls_go_as_fp8(ranks, nodes):
    ranks(nodes=nodes).run(_fp8_calls)


def _exact_calls():
    rank, group, inputs = dist.get_rank(), FP8Group(None), of_each_rank(4096)
    dist.all_reduce(out := inputs[rank].clone(), ReduceOp.MAX, group)
    assert_same_bits(out, torch.maximum(*inputs))
    dist.broadcast(out := inputs[rank].clone(), 1, group)
    assert_same_bits(out, inputs[1])
    dist.all_gather_object(out := [None, None], inputs[rank], group)
    assert_same_bits(torch.cat(out), torch.cat(inputs))
    out = torch.empty(4096)
    calls = [
        dist.P2POp(dist.isend, inputs[rank], 1 - rank, group),
        dist.P2POp(dist.irecv, out, 1 - rank, group),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    assert_same_bits(out, inputs[1 - rank])
    dist.barrier(group)
    return {reason for traffic in msamp.stats().values() for reason in traffic["exact"]}


def test_all_else_goes_exact_and_shows_in_stats(ranks):
    assert ranks(2).run(_exact_calls)[0] == {
        "op MAX",
        "dtype int64",
        "dtype uint8",
        "FP8Group.broadcast",
        "FP8Group.send",
    }


def _stands_in():
    real = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        group = FP8Group(real)
        assert group == real == FP8Group(group)
        assert {real: 1}[group] == 1
        assert group != dist.group.WORLD
        assert copy.deepcopy(group) == real
        assert dist.get_process_group_ranks(group) == [1, 2]
        assert (dist.get_rank(group), group.size(), dist.get_backend(group)) == (
            dist.get_rank() - 1,
            2,
            "gloo",
        )


def test_it_stands_in_for_the_real_group(ranks):
    ranks(3).run(_stands_in)


def sizes_of(rank):
    return [[3001, 5, 2049], [], [1500]][rank % 3]


def _to_owners():
    rank, size = dist.get_rank(), dist.get_world_size()

    def inputs(of):
        return [
            [normal(n, seed=of + n, dtype=torch.bfloat16) for n in sizes_of(r)] for r in range(size)
        ]

    outputs = [torch.empty(n) for n in sizes_of(rank)]
    sharded.reduce_scatter(outputs, inputs(rank), kind="owners")
    for index, out in enumerate(outputs):
        expected = sum(inputs(of)[rank][index].float() for of in range(size))
        assert_fp8(out, expected) if len(out) > 5 else torch.testing.assert_close(
            out, expected, rtol=0.02, atol=0.02
        )
    with pytest.raises(ValueError, match="outputs of sizes"):
        sharded.reduce_scatter([*outputs, torch.empty(1)], inputs(rank))


@each_layout
def test_owners_may_hold_any_tensors_or_none(ranks, nodes):
    ranks(nodes=nodes).run(_to_owners)


def _grouping():
    tensors = [normal(n, seed=dist.get_rank()) for n in (2305, 7, 4001)]
    together = [x.clone() for x in tensors]
    sharded.all_reduce(reversed(together))
    for x, expected in zip(tensors, together, strict=True):
        sharded.all_reduce([x])
        assert_same_bits(x, expected)


@each_layout
def test_a_tensors_result_does_not_depend_on_its_company(ranks, nodes):
    ranks(nodes=nodes).run(_grouping)


def _differences():
    size = dist.get_world_size()
    masters = [[normal(3001, seed=r), normal(3001, seed=r + 9)] for r in range(size)]
    replicas = [[x.bfloat16() for x in xs] for xs in masters]
    for step in range(50):
        for index, x in enumerate(x for xs in masters for x in xs):
            x += 0.002 * normal(3001, seed=100 * step + index)
        exact = [[None, "one-dimensional"]] * size
        sharded.all_gather(replicas, masters[dist.get_rank()], exact=exact, differences=True)
    for (weight, norm), (master, norm_master) in zip(replicas, masters, strict=True):
        assert error(weight, master) < 0.002  # That of bfloat16 itself, where FP8's is 0.026.
        assert_replicated(weight)
        assert_same_bits(norm, norm_master.bfloat16())
    assert msamp.stats()["all_gather"]["exact"] == {"one-dimensional": 50 * 3001}


@each_layout
def test_differences_keep_replicas_at_the_masters(ranks, nodes):
    ranks(nodes=nodes).run(_differences)


def _no_tensors():
    group = dist.new_group()
    assert sharded.all_reduce([], group=group, async_op=True).result() == []
    assert group not in channel._channels  # The CPU's channel would fail on an NCCL group.
    dist.barrier()  # Or a rank may close the group while another is still connecting to it.
    dist.destroy_process_group(group)


def test_a_call_with_no_tensors_sends_nothing(ranks):
    ranks(2).run(_no_tensors)


def _group_in_a_mesh():
    group = FP8Group(None)
    with pytest.raises(TypeError, match=r"ColwiseParallel.*msamp\.distributed\.tensor_parallel"):
        DeviceMesh.from_group(group, "cpu")
    assert group.group_name == dist.group.WORLD.group_name


def test_an_fp8_group_in_a_device_mesh_is_refused(ranks):
    ranks(2).run(_group_in_a_mesh)
