"""No token changes another, at widths that no block divides."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, normal, on_the_wire
from schedules import SCHEDULES, schedule

import msamp
from msamp import Recipe
from msamp.distributed import FP8Group, _stock, mappings


def _through_a_group(x, recipe):
    """Return each collective's result, with a token for each of the input's in the first place."""
    group, size = FP8Group(None, recipe), dist.get_world_size()
    copies = x.repeat(size, 1, 1)
    gathered, flat, share, mixed = (torch.empty_like(t) for t in (copies, copies, x, copies))
    parts, listed, own = (torch.empty_like(t) for t in (copies, copies, x))
    dist.all_reduce(total := x.clone(), group=group)
    group.allreduce_coalesced([normal(3000), together := x.clone(), normal(30, 128)]).wait()
    _stock.all_gather(gathered, x, group=group)
    _stock.all_gather(flat.view(-1), x, group=group)
    _stock.reduce_scatter(share.view(-1), copies, group=group)
    dist.all_to_all_single(mixed, copies, group=group)
    dist.all_gather(list(parts.chunk(size)), x, group=group)
    dist.all_to_all(list(listed.chunk(size)), [x] * size, group=group)
    dist.reduce_scatter(own, [x] * size, group=group)
    return [total, together, share, own], [gathered, flat, mixed, parts, listed]


def _through_mappings(x, recipe):
    group, size = dist.group.WORLD, dist.get_world_size()
    leaf = x.clone().requires_grad_()
    mappings.copy_to_model_parallel_region(leaf, group, recipe=recipe).backward(x)
    sums = [
        leaf.grad,
        mappings.reduce_from_model_parallel_region(x, group, recipe=recipe),
        mappings.scatter_to_sequence_parallel_region(x.repeat(size, 1, 1), group, recipe=recipe),
    ]
    return sums, [mappings.gather_from_sequence_parallel_region(x, group, recipe=recipe)]


def _causal(through, recipe, width, name):
    each = [normal(12, 2, width, seed=rank) for rank in range(dist.get_world_size())]
    x = each[dist.get_rank()]
    later = x.clone()
    later[5:] *= 30
    later[7, 0, 0] = torch.inf
    with schedule(name, 150_000):
        (sums, copies), changed = through(x, recipe), through(later, recipe)
    for first, second in zip(sums + copies, changed[0] + changed[1], strict=True):
        assert_same_bits(first[:5], second[:5])
        assert second[7, 1].isfinite().all()
    bound = 0.17 if recipe.format == "e2m1" else 0.045
    assert all(0.003 < error(total, sum(each)) < bound for total in sums)
    assert all(0.003 < error(copy, torch.cat(each)) < bound for copy in copies)


@pytest.mark.parametrize("through", [_through_a_group, _through_mappings])
@pytest.mark.parametrize("width", [2880, 201, 96])
@pytest.mark.parametrize(
    "recipe",
    [Recipe(), Recipe("int8"), Recipe("e2m1", forward_format="e2m1"), Recipe(block_size=None)],
    ids=["e4m3", "int8", "e2m1", "one scale"],
)
@pytest.mark.parametrize(
    ("nodes", "name"), list(zip([(0, 1, 2), (0, 0, 1, 1)], SCHEDULES, strict=True))
)
def test_later_tokens_change_no_earlier_one(ranks, through, recipe, width, nodes, name):
    ranks(nodes=nodes).run(_causal, through, recipe, width, name)


def _unlike_lists():
    rank, size = dist.get_rank(), dist.get_world_size()

    def block(sender, receiver):
        shape = {(0, 1): (0,), (1, 2): (9, 300), (2, 1): (900, 3)}.get((sender, receiver))
        return normal(*shape or (5, 2880), seed=sender * size + receiver)

    expected = [block(sender, rank) for sender in range(size)]
    got = [torch.empty_like(each) for each in expected]
    dist.all_to_all(got, [block(rank, each) for each in range(size)], group=FP8Group(None))
    for result, sent in zip(got, expected, strict=True):
        is_exact = sent.shape[-1] <= 3
        assert_same_bits(result, sent if is_exact else torch.stack([*map(on_the_wire, sent)]))


def test_each_pair_of_an_all_to_all_of_lists_has_rows_of_its_own(ranks):
    ranks(3).run(_unlike_lists)


def _as_if_alone():
    x, group = normal(8, 2880), FP8Group(None)
    got = mappings.gather_from_sequence_parallel_region(x, group)
    assert_same_bits(got[:8], torch.stack([on_the_wire(row) for row in x]))
    assert msamp.stats()["all_gather_into_tensor"]["bytes_sent"] == 8 * (2880 + 23 * 4)
    dist.all_reduce(narrow := normal(4096, 3), group=group)
    assert_same_bits(narrow, 2 * normal(4096, 3))
    assert msamp.stats()["all_reduce"]["exact"] == {"short rows": 3 * 4096}


def test_a_row_is_rounded_as_if_it_were_alone_unless_that_would_save_nothing(ranks):
    ranks(2).run(_as_if_alone)
