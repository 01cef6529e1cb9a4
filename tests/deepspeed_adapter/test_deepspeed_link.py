"""The bytes that really cross a link, between network namespaces of this machine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_link_carries_the_promised_share_and_what_stats_says():
    link = [BENCHMARKS / "slow-link", "none"]
    if (
        not shutil.which("ip")
        or subprocess.run([*link, "1", "true"], capture_output=True).returncode
    ):
        pytest.skip("slow-link needs root and iproute2")
    options = "--stages 0 1 2 3 --width 768 --layers 2 --steps 1 --warm-up 1"
    command = [*link, "2", sys.executable, BENCHMARKS / "deepspeed_step.py", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    for result, limit in zip(results, (0.55, 0.40, 0.40, 0.55), strict=True):
        assert result["share_of_bytes"] <= limit
        assert result["fp8_bytes_by_stats"] == pytest.approx(result["fp8_bytes"], rel=0.03)
