"""Activations take the recipe's forward format, and gradients and differences its format."""

import pytest
import torch
from checks import assert_same_bits, error, normal, on_the_wire, without_tables
from megatron_runs import SHARDED, Run, layout

import msamp
import msamp_megatron
from msamp import Recipe


def _against_stock(format, parallel, settings):
    with layout(**parallel):
        stock, ours = Run(**settings), Run({"recipe": Recipe(format)}, **settings)
        stock.backward(), ours.backward()
        found = error(*(torch.cat([g.flatten() for g in r.gradients()]) for r in (ours, stock)))
        ours.optimizer.step()
        ours.train([1])
        msamp.reset_stats()
        ours.train([2])
        traffic = [without_tables(kind, 4) for kind in msamp.stats().values()]
        ours.assert_replicas_identical()
        return found, [2 * kind["bytes_sent"] / kind["bytes_if_exact"] for kind in traffic]


@pytest.mark.parametrize(
    ("format", "parallel", "settings", "bound", "share"),
    [
        ("e2m1", {"tp": 2}, {"sequence_parallel": True}, 0.015, 0.52),
        ("e2m1", {}, {"ddp": SHARDED}, 0.1, 0.3),
        ("int8", {}, {}, 0.01, 0.53),
    ],
    ids=["activations", "gradients and differences", "int8"],
)
def test_each_kind_of_traffic_has_its_format(ranks, format, parallel, settings, bound, share):
    for found, shares in ranks(2).run(_against_stock, format, parallel, settings):
        assert bound / 3 < found < bound
        assert shares
        assert shares == pytest.approx([share] * len(shares), abs=0.02)


@pytest.mark.parametrize("settings", [{}, {"ddp": SHARDED}], ids=["whole", "sharded"])
def test_two_bits(ranks, settings):
    for found, shares in ranks(2).run(_against_stock, "int2", {}, settings):
        assert 0.05 < found < 0.55
        assert 0.14 < min(shares) <= max(shares) < 0.25


def test_error_feedback_is_refused_by_name():
    with pytest.raises(ValueError, match="Megatron cannot take error_feedback"):
        msamp_megatron.enable_fp8(torch.nn.Linear(1, 1), Recipe(error_feedback=True))


def _mapped():
    with layout(tp=2):
        x = normal(64, 128)
        got = msamp_megatron.gather_from_sequence_parallel_region(x, recipe=Recipe("e2m1"))
        assert_same_bits(got[:64], on_the_wire(x, Recipe("int8")))


def test_the_mappings_take_the_forward_format(ranks):
    ranks(2).run(_mapped)
