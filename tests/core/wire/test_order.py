"""Calls run in the order in which they were made, whoever makes them and whatever interrupts."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from schedules import SCHEDULES, schedule

import msamp.distributed as md
from msamp._wire.running.pipeline import Lane
from msamp._wire.running.transports import Sends

each_schedule = pytest.mark.parametrize("name", SCHEDULES)
CPU = torch.device("cpu")


def filled(*values):
    """FP8 holds a constant exactly, since its block's scale is made from it."""
    return [torch.full((4096,), float(value)) for value in values]


def assert_hold(tensors, *values):
    for tensor, expected in zip(tensors, filled(*values), strict=True):
        torch.testing.assert_close(tensor, expected)


def _from_a_callback(blocks):
    a, b, c = filled(1, 10, 1000)
    late = dist.get_rank() == 1
    md.all_reduce(torch.ones(1))
    if late:
        dist.barrier()
    first, second = md.all_reduce(a, async_op=True), md.all_reduce(b, async_op=True)
    if late:  # So the callback runs at once here, and on the other rank when `first` ends.
        first.wait()
    third = first.get_future().then(lambda _: md.all_reduce(c, async_op=not blocks))
    if not late:
        dist.barrier()
    second.wait()
    if work := third.wait():
        work.wait()
    assert_hold([a, b, c], 2, 20, 2000)


@pytest.mark.parametrize("blocks", [False, True])
def test_a_callbacks_call_does_not_jump_the_queue(ranks, blocks):
    ranks(2).run(_from_a_callback, blocks)


def _from_threads(name):
    tensors, works = filled(*range(12)), []
    with schedule(name):
        for index, tensor in enumerate(tensors):

            def call(tensor=tensor, async_op=index % 3 > 0):
                works.append(md.all_reduce(tensor, async_op=async_op))

            if (index + dist.get_rank()) % 2:
                (thread := threading.Thread(target=call)).start()
                thread.join()
            else:
                call()
        for work in filter(None, works):
            work.wait()
    assert_hold(tensors, *range(0, 24, 2))


@each_schedule
def test_it_does_not_matter_which_thread_calls(ranks, name):
    ranks(2).run(_from_threads, name)


def _interrupted(name, async_op):
    a, b = filled(1, 1000)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt_and_release():
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        dist.send(torch.ones(1), 1, aside)

    def call():
        if work := md.all_reduce(a, async_op=async_op):
            work.wait()

    aside = dist.new_group()
    with schedule(name):
        md.all_reduce(torch.ones(1))
        if dist.get_rank() == 0:
            (thread := threading.Thread(target=interrupt_and_release)).start()
            with pytest.raises(KeyboardInterrupt):
                call()
            thread.join()
        else:
            dist.recv(torch.ones(1), 0, aside)
            call()
        md.all_reduce(b)
    dist.destroy_process_group(aside)
    assert_hold([a, b], 2, 2000)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("async_op", [False, True])
def test_the_call_after_ctrl_c_is_right(ranks, async_op):
    """On a GPU's schedule the host waits for nothing, and a call that breaks off ends the group."""
    ranks(2).run(_interrupted, "sends", async_op)


def _failing(name):
    class Broken(BaseException):
        """Like the SystemExit of a signal's handler."""

    with schedule(name, lane_bytes=20_000) as channel:
        md.all_reduce(torch.ones(1))
        posts, post = [], channel.transport.post

        def fail_midway(*arguments):
            posts.append(arguments)
            if len(posts) == 3 and dist.get_rank() == 1:
                raise Broken
            return post(*arguments)

        channel.transport.post = fail_midway
        with pytest.raises(Broken if dist.get_rank() == 1 else RuntimeError):
            md.all_reduce(torch.ones(500_000))
        with pytest.raises(RuntimeError, match="an earlier collective on this group failed"):
            md.all_reduce(torch.ones(4096))


@each_schedule
@pytest.mark.timeout(80)  # Less than the group's time-out.
def test_a_call_that_breaks_off_on_one_rank_raises_on_all(ranks, name):
    ranks(3, fresh=True).run(_failing, name)
    ranks(3, fresh=True)


def _out_of_memory(name):
    with schedule(name):
        md.all_reduce(torch.ones(1))
        failing = mock.patch.object(Lane, "make_room", side_effect=torch.OutOfMemoryError)
        with failing if dist.get_rank() else contextlib.nullcontext(), pytest.raises(RuntimeError):
            md.all_reduce(*filled(10))
        with pytest.raises(RuntimeError, match="an earlier collective on this group failed"):
            md.all_reduce(*filled(1000))


@each_schedule
def test_a_rank_cannot_skip_a_call_that_it_had_no_memory_for(ranks, name):
    ranks(2, fresh=True).run(_out_of_memory, name)
    ranks(2, fresh=True)


def _dependent(name):
    def chain(async_op):
        x = normal(dist.get_world_size() * 30_000, seed=dist.get_rank())
        share, joined = x.new_zeros(30_000), torch.zeros_like(x)
        works = [
            md.all_reduce(x, async_op=async_op),
            md.reduce_scatter_tensor(share, x, async_op=async_op),
            md.broadcast(x, 1, async_op=async_op),
            md.all_gather_into_tensor(joined, share, async_op=async_op),
            md.all_reduce(joined[::2], async_op=async_op),
        ]
        if async_op:
            works[-1].wait()
        return torch.cat([x, share, joined])

    with schedule(name, lane_bytes=50_000):
        assert_same_bits(chain(True), chain(False))


@each_schedule
def test_calls_in_flight_may_use_each_others_results(ranks, name):
    ranks(3).run(_dependent, name)


def _overlapping():
    posted = threading.Semaphore(0)

    class Watched(Sends):
        def post(self, transfer, sent, received, scratch, first):
            if first:
                posted.release()
            return super().post(transfer, sent, received, scratch, first)

    tensors = [torch.ones(1 << 20) for _ in range(2)]
    with schedule(transport=Watched(dist.group.WORLD, CPU)) as channel:
        channel.topology()
        posted.acquire()
        if dist.get_rank() == 1:
            dist.barrier()
        works = []
        for x in tensors:  # On rank 0 the first cannot end, since the other rank has not begun.
            works.append(md.all_reduce(x, async_op=True))
            assert posted.acquire(timeout=20)
            while not (channel.scheduler._driver_waits or works[-1].is_completed()):
                time.sleep(0.01)
        if dist.get_rank() == 0:
            assert not works[0].is_completed()
            dist.barrier()
        works[1].wait()
    torch.testing.assert_close(torch.cat(tensors), torch.full((2 << 20,), 2.0))


def test_the_next_call_is_on_the_link_before_this_one_ends(ranks):
    ranks(2).run(_overlapping)


def _compiled(async_op):
    @torch.compile(backend="eager")
    def function(x):
        y = x * 2
        if work := md.all_reduce(y, async_op=async_op):
            work.wait()
        return y + 1

    assert_hold([function(*filled(1)), function(*filled(2))], 5, 9)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_compiled_function_can_call_a_collective(ranks, async_op):
    ranks(2).run(_compiled, async_op)


AFTER_MAIN = """
import sys, threading, torch, torch.distributed as dist, msamp.distributed as md
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", world_size=2, rank=int(sys.argv[1]))
def train():
    threading.main_thread().join()
    md.all_reduce(x := torch.ones(4096), async_op=True).wait()
    print(x.mean().round().item())
    dist.destroy_process_group()
threading.Thread(target=train).start()
"""


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread after that"
)
def test_a_thread_can_go_on_after_the_main_one_has_ended(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", AFTER_MAIN, rank, tmp_path], stdout=subprocess.PIPE, env=env
        )
        for rank in "01"
    ]
    try:
        assert [process.communicate(timeout=120)[0] for process in processes] == [b"2.0\n"] * 2
    finally:
        for process in processes:
            process.kill()
            process.communicate()
