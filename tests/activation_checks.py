"""What every integration that rounds activations has to meet, on the benchmarks' workloads."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import error
from commands import behind_a_link

import msamp
from msamp._wire.running.channel import Channel

INT8 = msamp.Recipe("int8")
BY_THE_RULE = {"embedding", "output head", "router", "one-dimensional", "not a linear weight"}


def assert_tracks_stock(workload, kind, steps=12):
    """On a rank: with int8, the first gradients are within 2%, and the last loss within 0.25%."""
    with workload as make:
        runs = []
        for recipe in (None, INT8):
            step = make(recipe, torch.float32, 8)
            runs.append([step(index) for index in range(steps)])
    stock, ours = runs
    traffic = msamp.stats()[kind]
    assert traffic["bytes_sent"] < 0.3 * traffic["bytes_if_exact"]
    gap = error(ours[0][1], stock[0][1])
    assert 0 < gap < 0.02
    if stock[0][0] is not None:
        print(f"gradients {gap:.2%}, loss {ours[-1][0] / stock[-1][0] - 1:+.3%}")
        assert stock[-1][0] < stock[0][0]
        assert ours[-1][0] == pytest.approx(stock[-1][0], rel=0.0025)


def assert_exact_inside_nvlink(workload, kind):
    """On a rank: NVLink joins ranks 0 and 1. Alone they are stock, and with others round less."""
    rank = dist.get_rank()
    with (
        mock.patch.object(Channel, "nvlink_domain", 1 + rank // 2),
        workload as make,
    ):
        stock, ours = (make(recipe, torch.float32, 8)(0)[1] for recipe in (None, INT8))
    traffic = msamp.stats()[kind]
    assert ("one NVLink domain" in traffic["exact"]) == (rank < 2)
    if dist.get_world_size() == 2:
        assert torch.equal(ours, stock)
    else:
        assert 0 < error(ours, stock) < 0.02
        assert (traffic["bytes_sent"] < traffic["bytes_if_exact"]) == (rank > 0)


def assert_mostly_compressed(workload, kind):
    """On a rank: `kind` takes at most 0.55 of bf16's bytes, and 90% of all are compressed."""
    with workload as make:
        step = make(INT8, torch.bfloat16, 32)
        step(0)
        msamp.reset_stats()
        with msamp.audit() as report:
            step(1)
    print(report)
    traffic, rows = msamp.stats()[kind], report.as_dict()["rows"]
    assert traffic["bytes_sent"] <= 0.55 * traffic["bytes_if_exact"]
    counted = sum(row["bytes"] for row in rows if row["reason"] not in BY_THE_RULE)
    assert report.as_dict()["compressed_bytes"] >= 0.9 * counted
    audited = sum(row["bytes"] for row in rows if row["kind"] == kind)
    assert 0.85 * traffic["bytes_sent"] < audited <= traffic["bytes_sent"]  # Less what is exact.


def assert_half_the_bytes_on_the_link(framework, count):
    results = behind_a_link("2", "benchmarks/activations.py", framework, "--steps=1", "--batch=64")
    assert len(results) == count
    for result in results:
        assert result["share_of_bytes"] <= 0.55, result
