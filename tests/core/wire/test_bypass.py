"""Where compression would lose, or is switched off, floats go through stock collectives."""

import contextlib
import os
import warnings
from unittest import mock

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_same_bits, error, normal, of_each_rank
from schedules import schedule
from workloads import all_six, ddp_gradients

import msamp
import msamp.distributed as md
from msamp import DistOp, Dtypes, TensorDist
from msamp._wire.planning.topology import Topology
from msamp._wire.running.transports import Collectives
from msamp.distributed import mappings, sharded

NVLINK, OFF = "one NVLink domain", "MSAMP_COMPRESS=0"
each_reason = pytest.mark.parametrize("reason", [NVLINK, OFF])


@contextlib.contextmanager
def uncompressed(reason):
    """Yield the kinds of transfer that an NVLink domain has been asked for."""
    kinds, rank = set(), dist.get_rank()

    class Watched(Collectives):
        def post(self, transfer, *buffers):
            kinds.add(transfer.kind)
            return super().post(transfer, *buffers)

    if reason == OFF:
        with mock.patch.dict(os.environ, MSAMP_COMPRESS="0"):
            yield kinds
        return
    topology = Topology.of(one := [1] * dist.get_world_size(), rank, linked=one)
    with schedule(
        "collectives", topology=topology, transport=Watched(dist.group.WORLD, runs.DEVICE)
    ):
        yield kinds


def _six(reason, dtype):
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [x.mul(8).round() for x in of_each_rank(size * 2305, dtype=dtype)]  # Sums are exact.
    with uncompressed(reason):
        out = all_six(inputs[rank], async_op=True)
    expected = {
        "all_reduce": sum(inputs),
        "reduce": sum(inputs) if rank == size - 1 else inputs[rank],
        "broadcast": inputs[-1],
        "all_to_all": torch.cat([x.chunk(size)[rank] for x in inputs]),
        "gather": torch.cat(inputs),
        "scatter": sum(inputs).chunk(size)[rank],
    }
    assert all(torch.equal(out[name], right) for name, right in expected.items())
    assert [list(kind["exact"]) for kind in msamp.stats().values()] == [[reason]] * 6


@each_reason
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_collectives_are_exact_and_stats_say_why(ranks, reason, dtype):
    ranks(3).run(_six, reason, dtype)


def _lists(reason):
    rank, sizes = dist.get_rank(), [[3001, 5], [], [2500]]
    totals = {n: sum(of_each_rank(n)) for own in sizes for n in own}
    with uncompressed(reason) as kinds:
        sharded.all_reduce(tensors := [normal(n, seed=rank) for n in totals], dist.ReduceOp.AVG)
        owned = [[normal(n, seed=rank) for n in own] for own in sizes]
        sharded.reduce_scatter(owned[rank], owned)
        replicas = [[torch.ones(n) for n in own] for own in sizes]
        sharded.all_gather(replicas, owned[rank], differences=True)
        gradients = ddp_gradients()
    assert kinds <= {"all_reduce", "reduce_scatter", "all_gather"}  # No sends.
    torch.testing.assert_close([3 * tensor for tensor in tensors], list(totals.values()))
    torch.testing.assert_close([t for own in replicas for t in own], list(totals.values()))
    last_inputs = [normal(4001, seed=20 + each) for each in range(3)]
    torch.testing.assert_close(gradients[-1], sum(last_inputs) / 3)


@each_reason
def test_lists_and_ddp_are_exact(ranks, reason):
    ranks(3).run(_lists, reason)


def _short_shard(reason):
    shards, values = sharded.Shards(4096, [slice(0, 4096), slice(4160, 8000)]), normal(8192)
    values[4096:4160] = values[8000:] = 0
    own = values[4096 * dist.get_rank() : 8000][:4096]
    with uncompressed(reason):
        sharded.all_gather_flat([whole := torch.zeros(8192)], [own], [shards])
        sharded.reduce_scatter_flat([total := torch.zeros_like(own)], [values], [shards])
    assert torch.equal(whole, values)
    assert torch.equal(total, 2 * own)


@each_reason
def test_one_ranks_shard_may_be_short(ranks, reason):
    ranks(2).run(_short_shard, reason)


def _at_its_own_pace():
    counts, x = torch.ones(8, dtype=torch.int64), torch.ones(4096)
    with uncompressed(OFF):
        first = md.all_reduce(counts, async_op=True)
        if dist.get_rank() == 1:
            first.wait()
        second = md.all_reduce(x, async_op=True)
        first.wait(), second.wait()
    assert (counts == 2).all()
    assert (x == 2).all()


def test_the_first_stock_call_does_not_hold_up_an_earlier_one(ranks):
    ranks(2, fresh=True).run(_at_its_own_pace)


def _stored():
    x = normal(5001, seed=dist.get_rank())
    scaled = [msamp.cast(x, Dtypes.kfloat8_e4m3), msamp.quantize(x)]
    TensorDist.all_reduce_avg(scaled)
    DistOp.all_reduce(codes := msamp.cast(x, Dtypes.kfloat8_e4m3).value, Dtypes.kfloat8_e4m3)
    return [codes, *(t for each in scaled for t in (each.value, each.meta.scale_inv))]


def _stored_either_way(reason):
    expected = _stored()
    with uncompressed(reason):
        for got, right in zip(_stored(), expected, strict=True):
            assert_same_bits(got, right)


@each_reason
def test_tensors_that_hold_codes_keep_their_meaning(ranks, reason):
    ranks(2).run(_stored_either_way, reason)


def _fsdp(reason, generation, replace):
    stock, _ = runs.update(runs.shard(runs.gpt(), generation, None))
    with uncompressed(reason):
        got, traffic = runs.update(runs.shard(runs.gpt(), generation, replace=replace))
    if reason == NVLINK and replace:  # The layers hold their weights as FP8.
        assert 0.005 < runs.worst_error(got, stock) < runs.UPDATE_BOUND
        assert runs.share_sent(traffic, "fsdp_weights") < 0.5
    else:
        assert runs.worst_error(got, stock) < 1e-5
    assert traffic["fsdp_gradients"]["exact"][reason] > 0


@each_reason
@pytest.mark.parametrize(("generation", "replace"), [(1, False), (1, True), (2, False), (2, True)])
def test_fsdp_is_exact_but_for_coded_weights_over_nvlink(ranks, reason, generation, replace):
    ranks(2).run(_fsdp, reason, generation, replace)


def _activations():
    x = normal(4096, seed=dist.get_rank())
    with uncompressed(NVLINK), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        md.all_reduce(x.clone())
        assert not said
        for _ in range(2):
            total = mappings.reduce_from_model_parallel_region(
                x, dist.group.WORLD, recipe=msamp.Recipe()
            )
            dist.all_reduce(x.clone(), group=md.FP8Group(None))
    assert ["MSAMP_COMPRESS=1" in str(each.message) for each in said] == [True]
    assert torch.equal(total, sum(of_each_rank(4096)))
    with uncompressed(NVLINK), mock.patch.dict(os.environ, MSAMP_COMPRESS="1"):
        md.all_reduce(x)
    assert 0.01 < error(x, total) < TWO_ROUNDINGS


def test_exact_activations_warn_once_and_compression_can_be_forced(ranks):
    ranks(2).run(_activations)


def _settings(name):
    x = torch.ones(4096)
    for variable, value in (("MSAMP_COMPRESS", "maybe"), ("MSAMP_SCRATCH_MIB", "1G")):
        with (
            mock.patch.dict(os.environ, {variable: value}),
            pytest.raises(ValueError, match=f"{variable} must be .* but is '{value}'"),
            schedule("collectives"),
        ):
            md.all_reduce(x)
    with (
        mock.patch.dict(os.environ, MSAMP_COMPRESS=str(dist.get_rank() % 2)),
        schedule(name),
        pytest.raises(ValueError, match=r"the same on all ranks.* ranks \[1\]"),
    ):
        md.all_reduce(x)
    assert (x == 1).all()


@pytest.mark.parametrize("name", ["sends", "collectives"])
def test_bad_or_unequal_settings_raise_on_every_rank(ranks, name):
    ranks(3, fresh=True).run(_settings, name)
    ranks(3, fresh=True)
