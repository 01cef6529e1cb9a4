"""What `stats()` counts, sampling, and the profiler."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import error, normal, on_the_wire

import msamp
import msamp.distributed as md
from msamp import _stats


def _counts():
    size = dist.get_world_size()
    for _ in range(2):
        md.all_reduce(torch.ones(size * 2048, dtype=torch.bfloat16))
    counted = msamp.stats()
    msamp.reset_stats()
    assert msamp.stats() == {}
    return counted


@pytest.mark.parametrize("size", [2, 3, 4])
def test_an_all_reduce_sends_each_other_rank_two_shards(ranks, size):
    values = 2 * 2 * (size - 1) * 2048
    traffic = {
        "calls": 2,
        "bytes_sent": values * 132 // 128,
        "bytes_if_exact": 2 * values,
        "exact": {},
    }
    assert ranks(size).run(_counts) == [{"all_reduce": traffic}] * size


def _sampled():
    x = normal(4096)
    x[::4] = 1e-12  # Too small for their blocks.
    with mock.patch.object(_stats.Sample, "add") as add:
        md.all_reduce(x.clone())
    assert not add.called
    assert "error" not in msamp.stats()["all_reduce"]
    msamp.sample_stats(every=2)
    try:
        for values in (x, torch.ones(4096), x * torch.inf):  # Sampled, passed over, ignored.
            md.all_reduce(values.clone())
        md.all_reduce(torch.ones(5))
    finally:
        msamp.sample_stats(None)
    flat = msamp.stats(flat=True)
    assert flat["msamp/all_reduce/error"] == pytest.approx(error(on_the_wire(x), x))
    return flat


def test_sampling_is_opt_in_and_gives_a_flat_dict_of_numbers(ranks):
    flat = json.loads(json.dumps(ranks(2).run(_sampled)[0]))
    assert all(isinstance(value, int | float) for value in flat.values())
    assert flat["msamp/all_reduce/flushed"] == 0.25
    assert flat["msamp/all_reduce/exact/below min_numel"] == 5


def test_a_bad_sampling_interval_is_refused():
    with pytest.raises(ValueError, match="got 0"):
        msamp.sample_stats(0)


def _profiled():
    with torch.profiler.profile() as profile:
        md.all_reduce(torch.ones(4096))
        md.broadcast(torch.ones(4096), 0, async_op=True).wait()
    return {event.name for event in profile.events()}


def test_collectives_show_by_name_in_the_profiler(ranks):
    assert {"msamp::all_reduce", "msamp::broadcast", "msamp::broadcast::wait"} <= ranks(2).run(
        _profiled
    )[0]
