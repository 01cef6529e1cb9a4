"""The six collectives on real processes: their results, and the guarantees about them."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from checks import (
    ONE_ROUNDING,
    TWO_ROUNDINGS,
    assert_replicated,
    assert_same_bits,
    error,
    normal,
    of_each_rank,
    on_the_wire,
)
from schedules import SCHEDULES, schedule
from torch.distributed import ReduceOp
from workloads import all_six

import msamp
import msamp.distributed as md
from msamp import Recipe
from msamp._wire.running.channel import channel_for

ALWAYS = Recipe(min_numel=0)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = {"2": (0, 0), "3": (0, 0, 0), "2x2": (0, 0, 1, 1), "2+1": (0, 1, 0)}


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


def _on_schedule(name, function, *args, **kwargs):
    global SCHEDULE
    SCHEDULE = name
    with schedule(name):
        return function(*args, **kwargs)


def small_chunks(lane_bytes):
    return schedule(SCHEDULE, lane_bytes)


@pytest.fixture(params=SCHEDULES)
def run(ranks, layout, request):
    return functools.partial(ranks(nodes=layout).run, _on_schedule, request.param)


def exact_sum(tensors):
    return torch.stack(tensors).double().sum(dim=0)


def neighbours(group=None):
    """For each rank: whether it is in this one's domain, which some other rank shares."""
    topology = channel_for(group or dist.group.WORLD, torch.device("cpu")).topology()
    return ((topology.domain_of == topology.domain) & topology.two_level).tolist()


def check_all_six(group=None, dtype=torch.float32, share=2305, recipe=Recipe(), slack=1.0):
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    size, rank = len(members), dist.get_rank(group)
    inputs = of_each_rank(size * share, dtype=dtype, ranks=members)
    out = all_six(inputs[rank], recipe, group)
    total = exact_sum(inputs)
    assert all(result.dtype == dtype for result in out.values())
    assert 0.01 < error(out["all_reduce"], total) < TWO_ROUNDINGS * slack
    assert 0.01 < error(out["scatter"], total.chunk(size)[rank]) < ONE_ROUNDING * slack
    if rank < size - 1:
        assert_same_bits(out["reduce"], inputs[rank])
    elif recipe.rounding == "nearest":
        assert_same_bits(out["reduce"], out["all_reduce"])
    expected = {
        "broadcast": [inputs[-1]],
        "gather": inputs,
        "all_to_all": [x.chunk(size)[rank] for x in inputs],
    }
    for name, pieces in expected.items():
        assert error(out[name], torch.cat(pieces)) < ONE_ROUNDING * slack
        if recipe.rounding == "nearest":
            exact = neighbours(group) if name == "all_to_all" else [False] * size
            sent = [x if e else on_the_wire(x, recipe) for x, e in zip(pieces, exact, strict=False)]
            assert_same_bits(out[name], torch.cat(sent))
    for name in ("all_reduce", "broadcast", "gather"):
        assert_replicated(out[name], group)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_six_are_right_and_keep_the_dtype(run, dtype):
    run(check_all_six, dtype=dtype)


@pytest.mark.parametrize(
    ("recipe", "slack"),
    [
        (Recipe(format="e5m2"), 2),
        (Recipe(block_size=None), 1),
        (Recipe(block_size=24), 1),
        (Recipe(rounding="stochastic"), 2**0.5),
    ],
    ids=["e5m2", "one scale", "odd blocks", "stochastic"],
)
def test_all_six_follow_the_recipe(run, recipe, slack):
    run(check_all_six, recipe=recipe, slack=slack)


def _subgroup():
    members = list(range(dist.get_world_size()))[-2:]
    group = dist.new_group(members)
    x = normal(4096, seed=dist.get_rank())
    if dist.get_rank() not in members:
        with pytest.warns(UserWarning, match="not in the group"):
            assert md.all_reduce(x, group=group, async_op=True) is None
        return
    check_all_six(group)
    md.broadcast(x, members[0], group)
    assert_same_bits(x, on_the_wire(normal(4096, seed=members[0])))


def test_subgroups_take_global_ranks_and_ignore_outsiders(run):
    run(_subgroup)


def any_size():
    size = dist.get_world_size()
    for numel, op in itertools.product([0, 1, 7, 2305, 100_003], [ReduceOp.SUM, ReduceOp.AVG]):
        # Positive, so that a handful of values cannot cancel and magnify the relative error.
        inputs = [x.abs() if numel < 100 else x for x in of_each_rank(numel)]
        x = inputs[dist.get_rank()].clone()
        md.all_reduce(x, op, recipe=ALWAYS)
        assert error(x, exact_sum(inputs) / (size if op == ReduceOp.AVG else 1)) < TWO_ROUNDINGS
        assert_replicated(x)
    for share in (0, 1):
        out = all_six(torch.ones(size * share), ALWAYS)
        torch.testing.assert_close(out["scatter"], torch.full((share,), float(size)))


def test_any_size_is_within_the_error_bound(run):
    run(any_size)


def _two_roundings():
    inputs = of_each_rank(10_001)
    x = inputs[dist.get_rank()].clone()
    md.all_reduce(x)
    domain_of = channel_for(dist.group.WORLD, x.device).topology().domain_of
    nodes = [(domain_of == each).nonzero()[0] for each in range(domain_of.max() + 1)]
    assert_same_bits(
        x, on_the_wire(sum(on_the_wire(sum(inputs[r] for r in node)) for node in nodes))
    )


def test_a_value_is_rounded_twice_and_summed_in_float32_in_rank_order(run):
    run(_two_roundings)


def _pipelining(recipe):
    x = normal(dist.get_world_size() * 9001, seed=dist.get_rank())
    torch.manual_seed(1)
    whole = all_six(x, recipe)
    torch.manual_seed(1)
    with small_chunks(20_000):
        cut = all_six(x, recipe, async_op=True)
    for name in whole:
        assert_same_bits(cut[name], whole[name])


@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(rounding="stochastic"), Recipe(block_size=None)], ids=range(3)
)
def test_results_do_not_depend_on_pipelining(run, recipe):
    run(_pipelining, recipe)


def _stochastic_mean():
    x = normal(4096)  # The same on all ranks, and so is their generator.
    results = torch.stack([x] * 40)
    for result in results:
        md.all_reduce(result, ReduceOp.AVG, recipe=Recipe(rounding="stochastic"))
    assert error(results.mean(dim=0), x) < error(results[0], x) / 5


def test_stochastic_errors_average_out_over_calls(run):
    run(_stochastic_mean)


def _overflow():
    last = dist.get_world_size() - 1
    recipes = [Recipe(), Recipe(format="e5m2"), Recipe(block_size=None), Recipe(min_numel=10**6)]
    for special, dtype, recipe in itertools.product([torch.inf, torch.nan], DTYPES, recipes):
        x = normal((last + 1) * 2048, dtype=dtype)
        if dist.get_rank() == last:
            x[5::2048] = special
        for name, out in all_six(x, recipe).items():
            assert not out.isfinite().all() or (name == "reduce" and dist.get_rank() != last), name
    x = torch.full((4096,), 3e38)
    md.all_reduce(x)
    assert not x.isfinite().any()


def test_overflow_on_one_rank_reaches_all(run):
    run(_overflow)


def _range():
    recipes = [Recipe(), Recipe(block_size=None), Recipe(min_numel=10**6)]
    for dtype, recipe in itertools.product(DTYPES, recipes):
        for value in (torch.finfo(dtype).max, -torch.finfo(dtype).tiny, 0.0):
            x = torch.full((dist.get_world_size() * 2048,), value, dtype=dtype)
            share, expected = torch.empty_like(x[:2048]), x.clone()
            md.reduce_scatter_tensor(share, x, ReduceOp.AVG, recipe=recipe)
            md.all_reduce(x, ReduceOp.AVG, recipe=recipe)
            torch.testing.assert_close(x, expected, rtol=2e-3, atol=0)
            torch.testing.assert_close(share, expected[:2048], rtol=2e-3, atol=0)


def test_zeros_stay_zero_and_an_average_that_fits_never_overflows(run):
    run(_range)


def _exact():
    rank, inputs = dist.get_rank(), of_each_rank(4096)
    inputs[0][7] = torch.nan
    for op, pick in [(ReduceOp.MAX, torch.amax), (ReduceOp.MIN, torch.amin)]:
        x = inputs[rank].clone()
        md.all_reduce(x, op)
        assert_same_bits(x, pick(torch.stack(inputs), dim=0), finite=False)
    for inputs in (
        [(x * 1e15).long() for x in of_each_rank(3000)],
        [x.double() for x in of_each_rank(3000)],
        [torch.complex(x, -x) for x in of_each_rank(3000)],
        of_each_rank(2047),
    ):
        x = inputs[rank].clone()
        md.all_reduce(x)
        torch.testing.assert_close(x, sum(inputs))
    return msamp.stats()["all_reduce"]["exact"]


def test_what_cannot_go_as_fp8_goes_exact_and_says_why(run):
    assert run(_exact)[0] == {
        "op MAX": 4096,
        "op MIN": 4096,
        "dtype int64": 3000,
        "dtype float64": 3000,
        "dtype complex64": 3000,
        "below min_numel": 2047,
    }


def _cancelling():
    for dtype, values, expected in [
        (torch.float16, [40000, 40000, -40000, -39008], 992),
        (torch.bfloat16, [256, 1, -256, 0], 1),
    ]:
        x = torch.full((4,), values[dist.get_rank()], dtype=dtype)
        md.reduce_scatter_tensor(share := x.new_empty(1), x)
        md.all_reduce(x)
        assert [*x.tolist(), share.item()] == [expected] * 5


@pytest.mark.parametrize("nodes", [(0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 1, 0)], ids=str)
def test_exact_16_bit_sums_are_made_in_float32(ranks, nodes):
    ranks(nodes=nodes).run(_cancelling)


def _views():
    rank, size = dist.get_rank(), dist.get_world_size()
    x = normal(size * 2100, seed=rank)
    expected = all_six(x)

    def strided(values):
        return torch.stack([values, torch.full_like(values, 7)], dim=1)[:, 0]

    out = {name: strided(x if len(t) == len(x) else t * 0) for name, t in expected.items()}
    md.all_reduce(out["all_reduce"])
    md.reduce(out["reduce"], size - 1)
    md.broadcast(out["broadcast"], size - 1)
    md.all_gather_into_tensor(out["gather"], strided(x))
    md.reduce_scatter_tensor(out["scatter"], strided(x), async_op=True).wait()
    md.all_to_all_single(out["all_to_all"], strided(x))
    for name, view in out.items():
        assert_same_bits(view.clone(), expected[name])
        assert (view._base[:, 1] == 7).all()

    with small_chunks(4000):
        whole = x.clone()
        md.reduce_scatter_tensor(whole.chunk(size)[rank], whole)
        assert_same_bits(whole.chunk(size)[rank], expected["scatter"])
        whole = x.repeat(size)
        md.all_gather_into_tensor(whole, whole.chunk(size)[rank])
        assert_same_bits(whole, expected["gather"])
    parameter = torch.nn.Parameter(x.clone())
    md.all_reduce(parameter, async_op=True).wait()
    assert_same_bits(parameter.data, expected["all_reduce"])


def test_strided_and_aliased_tensors_are_updated_in_place(run):
    run(_views)


def _uneven():
    rank, size = dist.get_rank(), dist.get_world_size()

    def piece(src, dst):  # From nothing, through exact, to many rounds.
        return normal([0, 3, 700, 9000][(src * 2 + dst) % 4], 3, seed=src * size + dst)

    sent, due = [piece(rank, r) for r in range(size)], [piece(r, rank) for r in range(size)]
    out = torch.empty_like(torch.cat(due))
    with small_chunks(20_000):
        md.all_to_all_single(out, torch.cat(sent), list(map(len, due)), list(map(len, sent)))
    exact = [near or len(x) <= 3 for x, near in zip(due, neighbours(), strict=True)]
    sent = [x if is_exact else on_the_wire(x) for x, is_exact in zip(due, exact, strict=True)]
    assert_same_bits(out, torch.cat(sent))


def test_all_to_all_takes_uneven_splits(run):
    run(_uneven)


def _alone():
    group, _ = dist.new_subgroups(1)
    x = normal(4096)
    for out in all_six(x, group=group).values():
        assert_same_bits(out, x)
    return msamp.stats()["all_reduce"]


def test_a_group_of_one_rounds_and_sends_nothing(ranks):
    expected = {"calls": 1, "bytes_sent": 0, "bytes_if_exact": 0, "exact": {"group of one": 4096}}
    assert ranks(2).run(_alone) == [expected] * 2


def _bad_input():
    x, size = normal(4097), dist.get_world_size()
    cases = [
        (TypeError, "a tensor, but got list", lambda: md.all_reduce([x])),
        (TypeError, "Recipe, but got 'e4m3'", lambda: md.all_reduce(x, recipe="e4m3")),
        (TypeError, "ReduceOp, but got 'sum'", lambda: md.all_reduce(x, "sum")),
        (TypeError, "dense", lambda: md.all_reduce(x.to_sparse())),
        (TypeError, "DistOp", lambda: md.all_reduce(x.to(torch.float8_e4m3fn))),
        (TypeError, "ProcessGroup", lambda: md.all_reduce(x, group=[0, 1])),
        (ValueError, "int64, but got AVG", lambda: md.all_reduce(x.long(), ReduceOp.AVG)),
        (ValueError, "expanded", lambda: md.all_reduce(x.expand(2, -1))),
        (ValueError, "src to be one of .* got 9", lambda: md.broadcast(x, 9)),
        (ValueError, "exactly one of dst", lambda: md.reduce(x)),
        (ValueError, f"{size * 4097} values .* has 4097", lambda: md.all_gather_into_tensor(x, x)),
        (TypeError, "float32 and torch.float16", lambda: md.reduce_scatter_tensor(x.half(), x)),
        (ValueError, f"{size} ranks, but it is 4097", lambda: md.all_to_all_single(x, x)),
        (ValueError, "add up to 4097", lambda: md.all_to_all_single(x, x, [1] * size, [1] * size)),
    ]
    if dist.get_rank() == 0:  # Had it sent anything, the next collective would go wrong.
        for kind, message, call in cases:
            with pytest.raises(kind, match=message):
                call()
        assert_same_bits(x, normal(4097))
        assert msamp.stats() == {}
    check_all_six()


def test_bad_input_fails_before_anything_is_sent(run):
    run(_bad_input)


@pytest.mark.parametrize("name", [name for name in md.__all__ if hasattr(dist, name)])
def test_signatures_are_torchs_with_a_recipe(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (md, dist))
    # Newer torch has a keyword for settings of the back end's own algorithms, which are not used.
    theirs = {key: p for key, p in theirs.items() if p.kind != p.KEYWORD_ONLY}
    assert [*ours] == [*theirs, "recipe"]
    assert all(ours[key].default == theirs[key].default for key in theirs)
