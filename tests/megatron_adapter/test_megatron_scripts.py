"""The example and the benchmark, run as a user would."""

import re

import pytest
from commands import behind_a_link, script


@pytest.mark.parametrize(
    ("size", "options", "kinds"),
    [
        (2, "--tp=2", ["tensor_parallel"]),
        pytest.param(4, "--tp=1 --pp=2 --ep=2", ["pipeline", "experts"], marks=pytest.mark.soak),
    ],
)
def test_the_example_learns_with_half_the_bytes(size, options, kinds):
    output = script("examples/megatron_gpt.py", "--steps=10", *options.split(), ranks=size)
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 1
    for kind in kinds:
        (share,) = re.findall(rf"megatron_{kind}: ([\d.]+)", output)
        assert float(share) <= 0.55


def test_the_link_carries_half_the_bytes_and_what_stats_says():
    options = "--link=none", "--steps=1", "--json"
    results = behind_a_link("2", "benchmarks/megatron_step.py", *options)
    assert [result["mode"] for result in results] == ["tp", "dp"]
    for result in results:
        stock, fp8 = result["stock"], result["fp8"]
        assert fp8["link_bytes"] <= 0.55 * stock["link_bytes"]
        assert fp8["stats_bytes"] <= fp8["link_bytes"] <= 1.06 * fp8["stats_bytes"]
        for run in (stock, fp8):
            assert run["audit_bytes"] == pytest.approx(run["link_bytes"], rel=0.05)
        # Gloo's own reduce-scatter sends more than it has to, which flatters the first check.
        # One rank owns the embeddings of 512 tokens and 32 places, and gathers them exactly.
        tables = (512 + 32) * 128 * 2 if result["mode"] == "dp" else 0
        assert fp8["link_bytes"] - tables <= 0.55 * (fp8["least_exact_bytes"] - tables)
