"""The GPU's scheduler orders its streams, on a model of them that exploits any gap."""

import ast
import weakref
from pathlib import Path

import clusters
import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from lazy_device import LazyDevice

import msamp
import msamp.distributed as md
from msamp._wire import calls
from msamp._wire.carry import Carry
from msamp._wire.planning.steps import Tuning
from msamp._wire.running import streamed
from msamp.distributed._call import make_call

RANKS, SHARE = 4, 60 * 128  # Chunks come out equal, as the echo needs.


@pytest.fixture(autouse=True)
def group():
    with clusters.fake_group(RANKS):
        yield


def lazy_device(per_node=2, lane_bytes=60_000, without=None):
    device, tuning = LazyDevice(without), Tuning(3, lane_bytes, collectives=True)
    parts = {"transport": device, "kernels": device, "streams": device.as_streams()}
    clusters.stub_out(per_node, tuning=tuning, **parts)
    return device


def program(device, after_each, at_wait):
    """Calls that share tensors with each other, and with the caller's own copies."""
    group = md.FP8Group(None)
    group.finishes_at_wait = at_wait
    options = {"group": group, "async_op": True}
    x, y, z, joined, *seen = (torch.zeros(RANKS * SHARE) for _ in range(7))
    share, strided = torch.zeros(SHARE), torch.zeros(2 * len(x))[::2]
    one_scale, exact, works = msamp.Recipe(block_size=None), msamp.Recipe(min_numel=1 << 40), []
    steps = [
        lambda: [t.copy_(normal(len(t), seed=i)) for i, t in enumerate((x, y, z, strided))],
        lambda: works.append(md.all_reduce(x, **options)),
        lambda: works.append(md.all_gather_into_tensor(y, y[:SHARE], **options, recipe=one_scale)),
        lambda: works.append(md.all_reduce(z, **options)),
        lambda: works.append(md.all_reduce(strided, **options)),
        lambda: works.append(md.reduce_scatter_tensor(share, x, **options)),
        lambda: works.append(md.all_gather_into_tensor(joined, share, **options)),
        lambda: works.append(md.all_to_all_single(share, y[:SHARE], **options, recipe=exact)),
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
        assert device.current_stream() is device.main
        device.run(seed)
        assert len(device.ran) == len(device.queued)
        assert_same_bits(torch.cat(results), expected)


def a_call_with_no_values(device):
    x, seen = torch.zeros(1), torch.zeros(1)
    with device.copies():
        x.copy_(torch.ones(1))
        call = make_call("all_reduce", None)
        carry = Carry(x, None, None)
        carry.after = lambda: seen.copy_(x)
        calls.all_reduce(call, [torch.empty(0)], dist.ReduceOp.SUM, carry=carry)
    return seen


def captured_and_replayed(device, seed):
    """Return the results of a call outside a graph, and of the same in a graph."""
    source, x, results = normal(RANKS * SHARE), torch.zeros(RANKS * SHARE), []
    seen = torch.zeros_like(x)

    def step():
        with device.copies():
            md.all_reduce(x.copy_(source), async_op=True).wait()
            seen.copy_(x)

    step()
    with device.graph() as replay:
        step()
    for run in (lambda: (step(), device.run(seed)), lambda: replay(seed)):
        for values in range(1, 3):
            source.copy_(normal(len(x), seed=values))
            run()
            results.append(seen.clone())
    return torch.cat(results).chunk(2)


@pytest.mark.parametrize("compress", ["0", "1"])
def test_a_graph_replays_a_call_on_new_values(monkeypatch, compress):
    monkeypatch.setenv("MSAMP_COMPRESS", compress)
    for seed in range(10):
        eager, replayed = captured_and_replayed(lazy_device(), seed)
        assert not torch.equal(*eager.chunk(2))
        assert_same_bits(replayed, eager)


def test_a_graph_refuses_what_it_would_freeze_and_the_group_lives():
    device, x = lazy_device(), torch.ones(RANKS * SHARE)
    stochastic, splits = msamp.Recipe(rounding="stochastic"), [SHARE - 1, SHARE, SHARE, SHARE + 1]
    md.all_reduce(x, recipe=stochastic)
    with device.graph():
        with pytest.raises(RuntimeError, match="the seed of its stochastic rounding"):
            md.all_reduce(x, recipe=stochastic)
        with pytest.raises(RuntimeError, match="once before the capture"):
            md.all_reduce(x)
        with pytest.raises(RuntimeError, match="With uneven splits"):
            md.all_to_all_single(x.clone(), x, splits, splits)
        with msamp.exact(group := md.FP8Group(None)):  # Stock's collective needs no tables.
            dist.all_reduce(x, group=group)
    md.all_reduce(x)


def waits_in_the_scheduler():
    for name in ("streamed.py", "pipeline.py", "work.py"):
        tree = ast.parse((Path(streamed.__file__).parent / name).read_text())
        for function in ast.walk(tree):
            # `Pipeline.wait` is for the CPU's scheduler.
            if isinstance(function, ast.FunctionDef) and (name, function.name) != (
                "pipeline.py",
                "wait",
            ):
                for node in ast.walk(function):
                    text = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                    if text.endswith((".wait_stream", ".wait_event")) or text == "work.wait":
                        yield name, node.lineno


@pytest.mark.parametrize(
    "site", [*waits_in_the_scheduler()], ids=lambda site: "{}:{}".format(*site)
)
def test_each_wait_of_the_scheduler_is_needed(site):
    def results(without, seed):
        device = lazy_device(without=without)
        found = [*program(device, lambda: None, at_wait=False), a_call_with_no_values(device)]
        device.run(seed)
        return torch.cat([*found, *captured_and_replayed(device, seed)])

    expected = results(None, 0)
    assert_same_bits(results(None, 1), expected)
    assert any(not torch.equal(results(site, seed), expected) for seed in range(20))


@pytest.mark.parametrize(("per_node", "ran"), [(1, "kkm"), (2, "kkkkmtt")])
def test_the_next_call_is_encoded_while_this_one_is_on_the_link(per_node, ran):
    device = lazy_device(per_node, lane_bytes=1 << 20)
    for _ in range(2):
        md.all_reduce(torch.ones(RANKS * SHARE), async_op=True)
    device.launch("matmul", lambda: None)
    device.run(stalled=[device.links["rail"]])
    assert "".join(sorted(name[0] for name in device.ran)) == ran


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
