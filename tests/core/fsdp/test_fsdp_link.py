"""FSDP's real bytes on a real link, as its benchmark counts them."""

import pytest
from commands import behind_a_link


def test_the_link_carries_half_of_bf16s_bytes_in_both_generations():
    options = "--width=256", "--repeats=1", "--json"
    first, second = behind_a_link("2", "benchmarks/fsdp_step.py", *options)
    for found in (first, second):
        sent = found["link_bytes"]
        assert sent["msamp"] <= 0.28 * sent["fp32"]
        assert sent["msamp"] <= 0.55 * min(sent["bf16"], found["ideal_bf16_bytes"])
        assert sent["msamp"] == pytest.approx(found["stats_bytes"], rel=0.02)
