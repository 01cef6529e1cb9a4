"""The bytes that really cross a link, between network namespaces of this machine."""

import pytest
from commands import behind_a_link


def test_the_link_carries_the_promised_share_and_what_stats_says():
    options = "--stages 0 1 2 3 --width 768 --layers 2 --steps 3 --warm-up 1"
    results = behind_a_link("2", "benchmarks/deepspeed_step.py", *options.split())
    for result, limit in zip(results, (0.55, 0.40, 0.40, 0.55), strict=True):
        assert result["share_of_bytes"] <= limit
        assert result["fp8_bytes_by_stats"] == pytest.approx(result["fp8_bytes"], rel=0.03)
        on_the_link = [result["stock_bytes"], result["fp8_bytes"]]
        assert result["bytes_by_audit"] == pytest.approx(on_the_link, rel=0.05)
