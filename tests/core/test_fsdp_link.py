"""FSDP's real bytes on a real link, as its benchmark counts them."""

import json
from pathlib import Path

import pytest
from test_link import slow_link  # noqa: F401

BENCHMARK = Path(__file__).parents[2] / "benchmarks/fsdp_step.py"


def test_the_link_carries_half_of_bf16s_bytes_in_both_generations(slow_link):  # noqa: F811
    script = (
        f"import runpy, sys; sys.argv[1:] = {['--width=256', '--repeats=1', '--json']}; "
        f"runpy.run_path({str(BENCHMARK)!r}, run_name='__main__')"
    )
    done = slow_link("2", script)
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    for found in (first, second):
        sent = found["link_bytes"]
        assert sent["msamp"] <= 0.28 * sent["fp32"]
        assert sent["msamp"] <= 0.55 * min(sent["bf16"], found["ideal_bf16_bytes"])
        assert sent["msamp"] == pytest.approx(found["stats_bytes"], rel=0.02)
