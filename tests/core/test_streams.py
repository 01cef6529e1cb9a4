"""The GPU's scheduler orders its streams, on a model of them that exploits any gap."""

import weakref

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from lazy_device import LazyDevice

import msamp
import msamp.distributed as md
from msamp._bench import clusters
from msamp._engine.settings import Tuning

RANKS, SHARE = 4, 60 * 128  # Chunks come out equal, as the echo needs.


@pytest.fixture(autouse=True)
def group():
    with clusters.fake_group(RANKS):
        yield


def lazy_device(per_node=2, lane_bytes=60_000):
    device, tuning = LazyDevice(), Tuning(3, lane_bytes, collectives=True)
    clusters.stub_out(per_node, tuning=tuning, transport=device, kernels=device, streams=device)
    return device


def program(device, after_each, at_wait):
    """Calls that share tensors with each other, and with the caller's own copies."""
    group = md.FP8Group(None)
    group.finishes_at_wait = at_wait
    options = {"group": group, "async_op": True}
    x, y, z, joined, *seen = (torch.zeros(RANKS * SHARE) for _ in range(7))
    share, strided = torch.zeros(SHARE), torch.zeros(2 * len(x))[::2]
    one_scale, works = msamp.Recipe(block_size=None), []
    steps = [
        lambda: [t.copy_(normal(len(t), seed=i)) for i, t in enumerate((x, y, z, strided))],
        lambda: works.append(md.all_reduce(x, **options)),
        lambda: works.append(md.all_gather_into_tensor(y, y[:SHARE], **options, recipe=one_scale)),
        lambda: works.append(md.all_reduce(z, **options)),
        lambda: works.append(md.all_reduce(strided, **options)),
        lambda: works.append(md.reduce_scatter_tensor(share, x, **options)),
        lambda: works.append(md.all_gather_into_tensor(joined, share, **options)),
        lambda: works.append(md.all_to_all_single(share, y[:SHARE], **options)),
        lambda: (works[2].wait(), seen[0].copy_(z)),
        lambda: (works[-1].wait(), seen[1].copy_(strided), seen[2].copy_(joined)),
        lambda: (md.all_reduce(joined, group=group), x.copy_(joined)),
    ]
    for step in steps:
        with device.copies():
            step()
        after_each()
    return [x, y, z, joined, share, strided, *seen]


@pytest.mark.parametrize("at_wait", [False, True])
@pytest.mark.parametrize("lane_bytes", [60_000, 1 << 20])
@pytest.mark.parametrize("per_node", [1, 2])
def test_results_do_not_depend_on_when_the_device_gets_to_them(per_node, lane_bytes, at_wait):
    prompt = lazy_device(per_node, lane_bytes)
    expected = torch.cat(program(prompt, prompt.run, at_wait=False))
    assert expected.isfinite().all()
    assert expected.count_nonzero() > 0.99 * len(expected)
    for seed in range(20):
        device = lazy_device(per_node, lane_bytes)
        results = program(device, lambda: None, at_wait)
        assert device.current() is device.streams[0]
        device.run(seed)
        assert len(device.ran) == len(device.queued)
        assert_same_bits(torch.cat(results), expected)


def test_the_next_call_is_encoded_while_this_one_is_on_the_link():
    device = lazy_device(per_node=1, lane_bytes=1 << 20)
    for _ in range(2):
        md.all_reduce(torch.ones(RANKS * SHARE), async_op=True)
    device.launch("matmul", lambda: None)
    device.run(stalled=device.links.values())
    assert sorted(device.ran) == ["kernel", "kernel", "matmul"]


@pytest.mark.parametrize(("at_wait", "order"), [(False, "ktkm"), (True, "ktmk")])
def test_a_group_can_queue_its_decode_at_wait(at_wait, order):
    device, group = lazy_device(per_node=1, lane_bytes=1 << 20), md.FP8Group(None)
    group.finishes_at_wait = at_wait
    work = dist.reduce_scatter_tensor(
        torch.ones(SHARE), torch.ones(RANKS * SHARE), group=group, async_op=True
    )
    device.launch("matmul", lambda: None)
    work.wait()
    assert "".join(name[0] for name in device.queued) == order


def test_a_calls_tensors_are_held_until_it_is_waited_for_or_done():
    device, share = lazy_device(), torch.ones(SHARE)

    def start():
        x = torch.ones(RANKS * SHARE)
        return weakref.ref(x), md.reduce_scatter_tensor(share, x, async_op=True)

    dropped = start()[0]
    waited, work = start()
    assert dropped() is not None
    assert waited() is not None
    device.run()
    work.wait()
    assert waited() is None
    start()
    assert dropped() is None
