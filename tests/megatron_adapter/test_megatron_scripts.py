"""The example and the benchmark, run as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SLOW_LINK = ROOT / "benchmarks" / "slow-link"


def _run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _has_links():
    if os.geteuid() != 0 or not shutil.which("ip"):
        return False
    return not subprocess.run([SLOW_LINK, "none", "1", "true"], capture_output=True).returncode


def test_the_example_learns_with_half_the_bytes():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    output = _run(*torchrun, "examples/megatron_gpt.py", "--steps=10")
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first - 1
    (share,) = re.findall(r"megatron_tensor_parallel: ([\d.]+)", output)
    assert float(share) <= 0.55


def test_the_link_carries_half_the_bytes_and_what_stats_says():
    if not _has_links():
        pytest.skip("slow-link needs root, iproute2 and network namespaces")
    benchmark = ["benchmarks/megatron_step.py", "--link=none", "--steps=1", "--json"]
    output = _run(SLOW_LINK, "none", "2", sys.executable, *benchmark)
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [result["mode"] for result in results] == ["tp", "dp"]
    for result in results:
        stock, fp8 = result["stock"], result["fp8"]
        assert fp8["link_bytes"] <= 0.55 * stock["link_bytes"]
        assert fp8["stats_bytes"] <= fp8["link_bytes"] <= 1.06 * fp8["stats_bytes"]
        # Gloo's own reduce-scatter sends more than it has to, which flatters the first check.
        assert fp8["link_bytes"] <= 0.55 * fp8["least_exact_bytes"]
