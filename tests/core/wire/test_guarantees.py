"""What holds on every way to the wire: for flat tensors, for rows and for sends."""

import datetime
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import ONE_ROUNDING, assert_same_bits, error, normal

import msamp
import msamp.distributed as md
from msamp import Recipe
from msamp.distributed.activations import RowGroup
from msamp.distributed.policy import Exact


def _tensors(x, got, recipe, group):
    return [md.all_to_all_single(got, x, *_splits(x), group, True, recipe=recipe)]


def _rows(x, got, recipe, group):
    rows = RowGroup(group, recipe, kind="rows")
    return [dist.all_to_all_single(got, x, *_splits(x), rows, async_op=True)]


def _sends(x, got, recipe, group):
    other = 1 - dist.get_rank()
    return [md.irecv(got, other, group, recipe=recipe), md.isend(x, other, group, recipe=recipe)]


def _splits(x):
    return [[len(x) * (rank != dist.get_rank()) for rank in range(2)]] * 2


each_way = pytest.mark.parametrize("way", [_tensors, _rows, _sends])


def _swapped(way, make, recipe=Recipe(), group=None):
    """Each of two ranks sends the other `make(rank)`. Return what came, and what was sent."""
    msamp.reset_stats()
    x, expected = make(dist.get_rank()), make(1 - dist.get_rank())
    for work in way(x, got := torch.zeros_like(x), recipe, group):
        work.wait()
    assert_same_bits(x, make(dist.get_rank()), finite=False)
    return got, expected


def _values(*shape, dtype=torch.float32):
    return lambda rank: (100 * normal(*shape, seed=rank)).to(dtype)


def _counted():
    (kind,) = msamp.stats().values()
    return kind


def _is_rounded_once_and_counted(way):
    for shape in ((64, 128), (1024, 8), (3, 2880)):
        assert 0.01 < error(*_swapped(way, _values(*shape))) < ONE_ROUNDING
        assert _counted()["bytes_if_exact"] == 4 * shape[0] * shape[1]
        assert _counted()["bytes_sent"] < 0.38 * _counted()["bytes_if_exact"]


def _gives_the_gates_reasons(way):
    for make, recipe, reason in (
        (_values(2, 128), Recipe(), "below min_numel"),
        (_values(64, 128, dtype=torch.float64), Recipe(), "dtype float64"),
        (_values(64, 128, dtype=torch.int32), Recipe(), "dtype int32"),
        (_values(64, 128), Exact(reason="a test"), "a test"),
    ):
        assert_same_bits(*_swapped(way, make, recipe))
        assert _counted()["exact"] == {reason: make(0).numel()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSAMP_COMPRESS", "0")
        assert_same_bits(*_swapped(way, _values(64, 128)))
        assert list(_counted()["exact"]) == ["MSAMP_COMPRESS=0"]


def _keeps_zeros_and_shows_overflows(way):
    def make(rank):
        x = _values(64, 128)(rank)
        x[0], x[1, 5], x[2, 7] = 0, torch.inf, torch.nan
        return x

    got, expected = _swapped(way, make)
    assert not got[0].any()
    assert not got[[1, 2], [5, 7]].isfinite().any()
    assert error(got[3:], expected[3:]) < ONE_ROUNDING


def _samples_its_error(way):
    msamp.sample_stats(1)
    try:
        measured = error(*_swapped(way, _values(64, 128)))
    finally:
        msamp.sample_stats(None)
    assert _counted()["error"] == pytest.approx(measured, rel=0.1)


def _has_a_future(way):
    x, got = _values(64, 128)(dist.get_rank()), torch.zeros(64, 128)
    futures = [work.get_future() for work in way(x, got, Recipe(), None)]
    assert torch.futures.wait_all(futures)[0][0] is got
    assert error(got, _values(64, 128)(1 - dist.get_rank())) < ONE_ROUNDING


def _refuses_unlike_formats_under_msamp_check(way):
    recipe = Recipe(["e4m3", "e5m2"][dist.get_rank()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSAMP_CHECK", "1")
        # The rank that notices first starts no more sends, and the other may wait for one.
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        with pytest.raises((ValueError, dist.DistBackendError), match="MSAMP_CHECK") as raised:
            _swapped(way, _values(64, 128), recipe, group)
    dist.all_gather_object(messages := [None, None], str(raised.value))
    assert any("e4m3" in each and "e5m2" in each for each in messages)


def _leaves_the_process_alone(way):
    before = torch.get_rng_state()
    with mock.patch.object(signal._signal, "signal", side_effect=AssertionError):
        _swapped(way, _values(64, 128), Recipe(rounding="stochastic"))
    assert torch.equal(torch.get_rng_state(), before)


@each_way
@pytest.mark.parametrize(
    "guarantee",
    [
        _is_rounded_once_and_counted,
        _gives_the_gates_reasons,
        _keeps_zeros_and_shows_overflows,
        _samples_its_error,
        _has_a_future,
        _refuses_unlike_formats_under_msamp_check,
        _leaves_the_process_alone,
    ],
)
def test_each_way(ranks, way, guarantee):
    ranks(2).run(guarantee, way)
    if guarantee is _refuses_unlike_formats_under_msamp_check:
        ranks(2, fresh=True)
