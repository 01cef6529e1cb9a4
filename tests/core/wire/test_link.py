"""Real bytes on a real link, between network namespaces of this machine."""

import pytest
from checks import largest
from commands import behind_a_link

COUNT = """
import json, torch, torch.distributed as dist, msamp
from msamp._bench.timing import link_bytes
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


def test_the_link_carries_half_of_bf16s_bytes_as_stats_says():
    first, second = behind_a_link("2", "-c", COUNT)
    for found in (first, second):
        assert found["fp8"] < 0.53 * found["bf16"]
        assert found["fp8"] == pytest.approx(found["stats"], rel=0.02)


@pytest.mark.parametrize(("layout", "ranks"), [("2x2", 4), ("3+2", 5)])
def test_little_over_a_byte_a_value_leaves_a_node_of_several_ranks(layout, ranks):
    found = behind_a_link(layout, "-c", COUNT)
    assert len(found) == ranks
    assert largest(rank["fp8"] for rank in found) <= 1.1


CUT = """
import datetime, os, pathlib, subprocess, sys, time, torch, torch.distributed as dist, msamp
dist.init_process_group("gloo")
dist.barrier()
group = dist.new_group(timeout=datetime.timedelta(seconds=5))
x = torch.ones(1 << 20)
msamp.distributed.all_reduce(x, group=group)
# They meet in a folder: a cut could strand a rank that has yet to leave a barrier on the network.
folder = pathlib.Path(sys.argv[1])
(folder / os.environ["RANK"]).touch()
while len(os.listdir(folder)) < 4:
    time.sleep(0.01)
if dist.get_rank() == 3:
    subprocess.run(["ip", "link", "set", os.environ["LINK_DEV"], "down"], check=True)
try:
    msamp.distributed.all_reduce(x, group=group, async_op=True).wait(datetime.timedelta(seconds=30))
except RuntimeError as error:
    print('{"gave up": %d}' % ("did not finish" in str(error)), flush=True)
"""


def test_a_cut_link_raises_on_every_rank_by_the_groups_time_out(tmp_path):
    assert behind_a_link("2x2", "-c", CUT, tmp_path) == [{"gave up": 0}] * 4
