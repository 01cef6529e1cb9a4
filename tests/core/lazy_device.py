"""A model of a GPU for one rank: all work is queued, and runs in any order the streams allow."""

import contextlib
import random
from types import SimpleNamespace
from unittest import mock

import torch
from late_gpu import CPU, Event, Gpu, Stream
from torch.utils._python_dispatch import TorchDispatchMode

from msamp._kernels import backends


class LazyDevice(Gpu):
    """It is also a channel's kernels, and its transport: one whose peers all send what it sends."""

    nonce = 0

    def __init__(self, without=None):
        super().__init__(without)
        self.links, self.queued, self.ran = {}, [], []

    def launch(self, name, action, stream=None):
        self.queued.append(name)
        (stream or self._current).queue.append(lambda: (self.ran.append(name), action()))

    def run(self, seed=0, stalled=()):
        """Rank the streams at random. Each runs only while all before it are idle or waiting."""
        streams = [stream for stream in self.streams if stream not in stalled]
        random.Random(seed).shuffle(streams)
        with torch.inference_mode():
            while stream := next(filter(Stream.can_run, streams), None):
                if callable(work := stream.queue.popleft()):
                    work()

    def bind(self, tensors, device):
        """The addresses reach the device in the current stream's order."""
        bound, addresses = [], backends.backend(CPU).bind(tensors, CPU)
        self._current.queue.append(lambda: bound.append(addresses))
        return bound

    def load_table(self, *table):
        kernel = backends.backend(CPU).load_table(*table)
        return lambda bound, *rest: self.launch("kernel", lambda: bound and kernel(bound[0], *rest))

    def post(self, transfer, sent, received, scratch, first):
        def echo():
            if transfer.kind == "reduce_scatter":
                rows = sent.view(transfer.dtype).view(len(transfer.team.ranks), -1)
                received.view(transfer.dtype).copy_(rows.sum(dim=0))
            else:
                received.view(-1, len(sent)).copy_(sent.clone())

        if transfer.team.name not in self.links:  # As in NCCL, each group has a stream.
            self.links[transfer.team.name] = self.Stream()
        link = self.links[transfer.team.name]
        link.queue.append(self._current.record_event())
        self.launch("transfer", echo, link)
        done = link.record_event()
        return [SimpleNamespace(wait=lambda: self._current.wait_event(done))]

    def close(self, aborted):
        """There is nothing to free."""

    @contextlib.contextmanager
    def graph(self):
        """Capture the block, and yield what replays it. As on a GPU, no event may be queried."""
        self.run()
        captured = {}

        def replay(seed):
            for stream, queue in captured.items():
                for work in queue:
                    if isinstance(work, Event):
                        work.happened = False
                stream.queue.extend(queue)
            self.run(seed)
            assert not any(stream.queue for stream in self.streams), "it waits for an older event"

        with (
            mock.patch.object(backends, "is_capturing", return_value=True),
            mock.patch.object(Event, "query", side_effect=AssertionError),
        ):
            yield replay
        for stream in self.streams:
            captured[stream] = list(stream.queue)
            stream.queue.clear()

    def copies(self):
        """Return a context in which `Tensor.copy_` is queued too."""
        device = self

        class Copies(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function is not torch.ops.aten.copy_.default:
                    return function(*args, **kwargs or {})
                device.launch("copy", lambda: function(*args))
                return args[0]

        return Copies()
