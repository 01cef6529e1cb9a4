"""A model of a GPU on the CPU, on which real frameworks train with the GPU's schedule.

Its side streams run as late as their waits allow. Its allocator fills memory with NaN when that is
new, and when it is freed. So a wait that is missing, or a tensor that is let go early, changes the
result. Transfers are Gloo's.
"""

import contextlib
import ctypes
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from msamp._kernels import backends
from msamp._wire.running import channel, streamed
from msamp._wire.running.channel import for_collectives
from msamp._wire.running.transports import Collectives

CPU = torch.device("cpu")
_IN_BETWEEN = ("running.work", "_wire.guards", "torch._compile", "_dynamo.eval_frame")


class Event:
    """It has happened, until it is recorded."""

    def __init__(self, gpu):
        self._gpu, self.stream, self.happened = gpu, None, True

    def record(self, stream=None):
        self.stream, self.happened = stream or self._gpu.current_stream(), False
        self.stream.queue.append(lambda: setattr(self, "happened", True))
        return self

    def query(self):
        return self.happened

    def synchronize(self):
        while not self.happened:
            self.stream.step()


class Stream:
    def __init__(self, gpu):
        self._gpu, self.queue = gpu, deque()

    def record_event(self):
        return Event(self._gpu).record(self)

    def wait_event(self, event):
        if self._gpu.keeps_this_wait():
            self.queue.append(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def can_run(self):
        return self.queue and getattr(self.queue[0], "happened", True)

    def step(self):
        work = self.queue.popleft()
        with _disable_current_modes(), torch.inference_mode():
            getattr(work, "synchronize", work)()

    def synchronize(self):
        self.record_event().synchronize()


class Gpu:
    """Stands for `torch.cuda`. A wait's *site* is a file of msamp's and a line in it."""

    def __init__(self, without=None):
        self.without, self.sites, self.streams = without, set(), []
        self.main = self._current = self.Stream()

    def Stream(self, *args, **options):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def Event(self):
        return Event(self)

    def current_stream(self, device=None):
        return self._current

    def set_stream(self, stream):
        self._current = stream

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def as_streams(self):
        """Return the engine's own `Streams`, on its branches for CUDA."""
        streams = streamed.Streams(torch.device("cuda"))
        streams._module, streams.device = self, CPU
        return streams

    def keeps_this_wait(self):
        """Note who waits, in the engine and above it. Say no if one of them is `without`."""
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or frame.f_code.co_name == "<lambda>":
            frame = frame.f_back
        frames = [frame]
        while frames[-1].f_globals["__name__"].endswith(_IN_BETWEEN):
            frames.append(frames[-1].f_back)
        sites = [
            (Path(each.f_code.co_filename).name, each.f_lineno)
            for each in (frames[0], frames[-1])
            if each.f_globals["__name__"].startswith("msamp")
        ]
        self.sites.update(sites)
        return self.without not in sites


def _bytes_at(address, nbytes):
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


class Allocator:
    """Queued work has only addresses, as a kernel does. Memory is free when only this holds it."""

    def __init__(self, gpu):
        self._gpu, self._live, self._freed = gpu, {}, []

    def allocate(self, tensor):
        if (storage := tensor.untyped_storage()).nbytes():
            self._live[storage._cdata] = storage, self._gpu.current_stream()
            storage.fill_(0xFF)

    def alias(self, tensor):
        storage = tensor.untyped_storage()
        if not storage.nbytes():
            return tensor
        self._live.setdefault(storage._cdata, (storage, self._gpu.main))
        with _disable_current_modes():
            memory = _bytes_at(storage.data_ptr(), storage.nbytes()).untyped_storage()
            return tensor.new_empty(0).set_(
                memory, tensor.storage_offset(), tensor.shape, tensor.stride()
            )

    def reuse(self):
        """As torch does: for the next work on the stream that has allocated it."""
        for key in [key for key in self._live if torch._C._storage_Use_Count(key) == 1]:
            storage, stream = self._live.pop(key)
            self._freed.append(storage)
            stream.queue.append(lambda storage=storage: storage.fill_(0xFF))


class LateGpu(Gpu):
    """It is also a channel's kernels. The main stream runs when the host next computes."""

    def __init__(self, without=None):
        super().__init__(without)
        self.memory, self.promised = Allocator(self), {}

    def launch(self, action, *arguments, stream=None):
        arguments = tree_map_only(torch.Tensor, self.memory.alias, arguments)
        (stream or self._current).queue.append(lambda: action(*arguments))

    def catch_up(self):
        self.memory.reuse()
        while self.main.queue:
            self.main.step()

    def bind(self, tensors, device):
        """The addresses reach the device in the current stream's order."""
        bound = []
        self.launch(lambda *each: bound.append(backends.backend(CPU).bind(each, CPU)), *tensors)
        return bound

    def load_table(self, *table):
        kernel = backends.backend(CPU).load_table(*table)

        def run(bound, scratch, seed):
            self.launch(lambda memory: kernel(bound[0], memory, seed) if bound else None, scratch)

        return run


class _Links(Collectives):
    """Each team has a stream, and a group that the user's calls cannot get in the way of."""

    def __init__(self, group, gpu):
        super().__init__(group, CPU)
        self._gpu, self._streams = gpu, {}

    def _uses_the_group(self, team):
        return not self.nonce

    def post(self, transfer, sent, received, scratch, first):
        def now(*buffers):
            for work in Collectives.post(self, transfer, *buffers, first):
                work.wait()

        if not self.nonce:  # The ranks are meeting.
            return super().post(transfer, sent, received, scratch, first)
        gpu = self._gpu
        link = self._streams[transfer.team.name] = (
            self._streams.get(transfer.team.name) or gpu.Stream()
        )
        link.queue.append(gpu.current_stream().record_event())
        gpu.launch(now, sent, received, scratch, stream=link)
        done = link.record_event()
        return [SimpleNamespace(wait=lambda: gpu.current_stream().wait_event(done))]


class _Operators(TorchDispatchMode):
    """Queues torch's own operators on side streams."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if FakeTensor in types or torch._guards.active_fake_mode():  # DTensor works out a shape.
            return operator(*args, **kwargs or {})
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        gpu, kwargs = self._gpu, kwargs or {}
        stream, inputs = gpu.current_stream(), _tensors((args, kwargs))
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        for tensor in inputs:
            if (event := gpu.promised.get(tensor.untyped_storage()._cdata)) is not None:
                stream.queue.append(event)
        gpu.catch_up()
        name = operator._schema.name
        if stream is gpu.main or name.startswith(("c10d", "profiler", "aten::_local_scalar")):
            stream.synchronize() if name.startswith(("c10d", "aten")) else None
            return operator(*args, **kwargs)
        # A trial gives the results' shapes, and then is undone.
        before = [(tensor, tensor.clone()) for tensor in inputs]
        results = operator(*args, **kwargs)
        for tensor, values in before:
            if not torch.equal(_bits(tensor), _bits(values)):
                tensor.data.copy_(values)
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        is_new = [t.untyped_storage()._cdata not in given for t in _tensors(results)]
        new = [tensor for tensor, wanted in zip(_tensors(results), is_new, strict=True) if wanted]
        for tensor in new:
            gpu.memory.allocate(tensor)

        def run(args, kwargs, new):
            again = zip(_tensors(operator(*args, **kwargs)), is_new, strict=True)
            for tensor, values in zip(new, (t for t, wanted in again if wanted), strict=True):
                tensor.copy_(values)

        if "empty" not in name:
            gpu.launch(run, args, kwargs, new)
        return results


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


@contextlib.contextmanager
def late_gpu(without=None, prompt=False):
    """Put every group on the model for the block, FSDP2's own streams included.

    Args:
        without: The site of a wait to leave out.
        prompt: Only select the GPU's schedule, on which each step then blocks.
    """
    gpu, stock, submit = LateGpu(without), channel.Channel, streamed.StreamScheduler.submit

    def new_channel(group, device):
        parts = {"transport": _Links(group, gpu), "streams": gpu.as_streams(), "kernels": gpu}
        with _disable_current_modes():
            made = stock(group, device, tuning=tuning, **{} if prompt else parts)
            made.topology()
        return made

    def submit_early(scheduler, job, *options):
        """The kernel that computes a call's tensors has yet to run."""
        if gpu.current_stream() is gpu.main and all(q.done.happened for q in scheduler._queued):
            gpu.catch_up()
            with _disable_current_modes():
                saved = [(t.data, t.clone()) for t in _tensors(job.tensors)]
                for tensor, values in saved:
                    gpu.launch(lambda x, values=values: x.copy_(values), tensor)
                    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
                del saved, tensor
        submit(scheduler, job, *options)

    class Future(torch.futures.Future):
        def __init__(self, devices):
            super().__init__()

        def set_result(self, results):
            done = gpu.current_stream().record_event()
            gpu.promised |= {tensor.untyped_storage()._cdata: done for tensor in results}
            super().set_result(results)

    tuning = for_collectives()._replace(lane_bytes=100_000)
    with contextlib.ExitStack() as stack:
        channels = stack.enter_context(mock.patch.object(channel, "_channels", {}))
        stack.callback(lambda: [each[CPU].close() for each in channels.values()])
        stack.enter_context(mock.patch.object(channel, "Channel", new_channel))
        if not prompt:
            names = "Stream", "Event", "current_stream", "stream"
            stack.enter_context(
                mock.patch.multiple(torch.cpu, **{n: getattr(gpu, n) for n in names})
            )
            stack.enter_context(mock.patch.object(streamed, "Future", Future))
            stack.enter_context(mock.patch.object(streamed.StreamScheduler, "submit", submit_early))
            stack.enter_context(_Operators(gpu))
        yield gpu
        for stream in gpu.streams:
            stream.synchronize()


def waits_that_matter(train):
    """On a rank: check that `train`, which returns a tensor, gives the same bits when late.

    Return the files of the waits above the engine's scheduler, having seen that each one matters.
    """
    with late_gpu(prompt=True):
        expected = train()
    with late_gpu() as gpu:
        got = train()
    assert expected.isfinite().all()
    assert torch.equal(got, expected), f"{int((got != expected).sum())} of {got.numel()} differ"
    sites = sorted(site for site in gpu.sites if site[0] not in ("streamed.py", "pipeline.py"))
    for site in sites:
        with late_gpu(without=site):
            differs = torch.tensor(float(not torch.equal(train(), expected)))
        torch.distributed.all_reduce(differs)
        assert differs, f"nothing changes without the wait at {site}"
    return {file for file, _ in sites}
