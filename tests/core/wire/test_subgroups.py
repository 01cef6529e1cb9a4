"""The groups that the GPU's schedule makes for nodes and rails, and what NCCL would not survive."""

import pickle
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from schedules import CPU, schedule
from test_collectives import check_all_six
from torch.distributed import distributed_c10d as c10d

import msamp
import msamp.distributed as md
from msamp._wire.running import torch_groups
from msamp._wire.running.channel import for_collectives, open_channel

TWO_BY_TWO = (0, 0, 1, 1)


def on_the_gpus_schedule(group):
    """Make a call, and return the groups that it made."""
    channel = open_channel(group, CPU, tuning=for_collectives())
    md.all_reduce(torch.ones(50_000), group=group)
    return channel.transport._subgroups


def _members_only():
    members = [0, 1, 3, 4]
    dist.new_group([0, 2])  # So that the members know different numbers of groups.
    group = dist.new_group(members)
    if dist.get_rank() in members:
        made = dict(subgroups := on_the_gpus_schedule(group))
        check_all_six(group)
        assert subgroups == made
        rank, node = dist.get_rank(), members[:2] if dist.get_rank() < 3 else members[2:]
        assert {name: dist.get_process_group_ranks(each) for name, each in made.items()} == {
            "before_link": node,
            "rail": [rank % 3, rank % 3 + 3],
            "after_link": node,
        }
    dist.barrier(dist.new_group())  # The user's next group still forms.


def test_they_are_made_once_and_by_the_members_alone(ranks):
    ranks(nodes=(0, 0, 0, 1, 1), fresh=True).run(_members_only)


def _recorded():
    on_the_gpus_schedule(dist.new_group())
    trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    return {entry["process_group"][0].split("-")[2] for entry in trace["entries"][-4:]}


def test_torchs_flight_recorder_sees_their_calls(ranks):
    assert ranks(nodes=TWO_BY_TWO).run(_recorded) == [{"before_link", "rail", "after_link"}] * 4


def _time_outs():
    def time_outs():
        return {torch_groups.timeout_of(each, CPU).seconds for each in subgroups.values()}

    group = dist.new_group(timeout=timedelta(seconds=77))
    subgroups = on_the_gpus_schedule(group)
    assert time_outs() == {77}
    c10d._set_pg_timeout(timedelta(seconds=55), group)
    md.all_reduce(torch.ones(50_000), group=group)
    assert time_outs() == {55}
    dist.destroy_process_group(group)


def test_they_follow_the_groups_time_out(ranks):
    ranks(nodes=TWO_BY_TWO).run(_time_outs)


def _ended(end, method, whole_job):
    group = dist.new_group()
    subgroups = on_the_gpus_schedule(group)
    ours, ended = list(subgroups.values()), []
    dist.barrier()

    def note(ending):
        ended.append((ending, group in c10d._world.pg_map))

    with mock.patch.object(dist.ProcessGroup, method, note):
        getattr(c10d, end)(None if whole_job else group)
    assert not subgroups
    assert not set(ours) & set(c10d._world.pg_map)
    # For the whole job, torch's own loop ends them, which on NCCL is one call.
    assert [in_torchs_loop for each, in_torchs_loop in ended if each in ours] == [whole_job] * 3


@pytest.mark.parametrize("whole_job", [False, True])
@pytest.mark.parametrize(
    ("end", "method"), [("destroy_process_group", "shutdown"), ("_abort_process_group", "abort")]
)
def test_they_end_as_the_group_does(ranks, end, method, whole_job):
    ranks(nodes=TWO_BY_TWO).run(_ended, end, method, whole_job)
    ranks(nodes=TWO_BY_TWO, fresh=True)


def _named_by_device():
    group = dist.new_group(backend="cpu:gloo,cuda:gloo")
    assert torch_groups.backend_name(group, torch.device("cuda")) == "gloo"
    assert len(on_the_gpus_schedule(group)) == 3
    dist.destroy_process_group(group)


def test_gloo_is_recognised_under_a_name_with_devices(ranks):
    ranks(nodes=TWO_BY_TWO).run(_named_by_device)


def _coalescing():
    x, other = torch.ones(4096), dist.new_group()
    with schedule("collectives"):
        for _ in range(2):  # Before and after the topology is known.
            with dist._coalescing_manager(other), pytest.raises(RuntimeError, match="_coalescing"):
                md.all_reduce(x)
            md.all_reduce(x)
    torch.testing.assert_close(x, torch.full_like(x, 4))
    dist.destroy_process_group(other)


def test_a_call_inside_anothers_coalescing_is_refused_and_the_group_lives(ranks):
    ranks(2).run(_coalescing)


def _batch():
    peer, x = 1 - dist.get_rank(), torch.full((3,), float(dist.get_rank()))
    group, got = md.FP8Group(None), torch.empty(3)
    batch = [dist.P2POp(dist.irecv, got, peer, group), dist.P2POp(dist.isend, x, peer, group)]
    with (
        mock.patch.object(torch_groups, "batches_sends", return_value=True),  # As on NCCL.
        pytest.raises(ValueError, match="Give it the real group"),
    ):
        dist.batch_isend_irecv(batch)
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert got.tolist() == [peer] * 3


def test_an_fp8_group_refuses_a_batch_of_sends_that_could_deadlock(ranks):
    ranks(2).run(_batch)


def _unsigned():
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        with pytest.raises(TypeError, match=f"cannot reduce {dtype}"):
            md.all_reduce(torch.ones(8, dtype=dtype))
        md.broadcast(x := torch.full((8,), dist.get_rank(), dtype=dtype), 1)
        assert x.tolist() == [1] * 8
    assert list(msamp.stats()) == ["broadcast"]


def test_unsigned_sums_are_refused_and_the_group_lives(ranks):
    ranks(2).run(_unsigned)
