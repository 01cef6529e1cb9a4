"""Real bytes on a real link, between network namespaces of this machine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SLOW_LINK = Path(__file__).parents[2] / "benchmarks/slow-link"


@pytest.fixture(scope="module")
def slow_link():
    def run(layout, script):
        command = [SLOW_LINK, "none", layout, sys.executable, "-c", script]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    if (
        not shutil.which("ip")
        or subprocess.run([SLOW_LINK, "none", "1", "true"], capture_output=True).returncode
    ):
        pytest.skip("slow-link needs root and iproute2")
    return run


COUNT = """
import json, torch, torch.distributed as dist, msamp
from msamp._cli.timing import link_bytes
dist.init_process_group("gloo")
x = torch.randn(1 << 21)
def bytes_a_value(call):
    before = link_bytes()
    dist.barrier()
    call()
    dist.barrier()
    return (link_bytes() - before) / len(x)
found = {"bf16": bytes_a_value(lambda: dist.all_reduce(x.bfloat16()))}
found["fp8"] = bytes_a_value(lambda: msamp.distributed.all_reduce(x))
print(json.dumps(found | {"stats": msamp.stats()["all_reduce"]["bytes_sent"] / len(x)}), flush=True)
dist.destroy_process_group()
"""


def reports(done):
    assert done.returncode == 0, done.stderr
    return [json.loads("{" + part.partition("}")[0] + "}") for part in done.stdout.split("{")[1:]]


def test_the_link_carries_half_of_bf16s_bytes_as_stats_says(slow_link):
    first, second = reports(slow_link("2", COUNT))
    for found in (first, second):
        assert found["fp8"] < 0.53 * found["bf16"]
        assert found["fp8"] == pytest.approx(found["stats"], rel=0.02)


def test_little_over_a_byte_a_value_leaves_a_node_of_two_ranks(slow_link):
    found = reports(slow_link("2x2", COUNT))
    assert len(found) == 4
    assert max(rank["fp8"] for rank in found) <= 1.1


CUT = """
import datetime, os, subprocess, torch, torch.distributed as dist, msamp
dist.init_process_group("gloo")
dist.barrier()
group = dist.new_group(timeout=datetime.timedelta(seconds=5))
x = torch.ones(1 << 20)
msamp.distributed.all_reduce(x, group=group)
dist.barrier()
if dist.get_rank() == 3:
    subprocess.run(["ip", "link", "set", os.environ["LINK_DEV"], "down"], check=True)
try:
    msamp.distributed.all_reduce(x, group=group, async_op=True).wait(datetime.timedelta(seconds=30))
except RuntimeError as error:
    print('{"gave up": %d}' % ("did not finish" in str(error)), flush=True)
"""


def test_a_cut_link_raises_on_every_rank_by_the_groups_time_out(slow_link):
    assert reports(slow_link("2x2", CUT)) == [{"gave up": 0}] * 4
