"""A model of a GPU's streams on the CPU: work is queued, and runs later in any order they allow."""

import random
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msamp._engine.streamed import Streams
from msamp._kernels import backends

CPU = torch.device("cpu")


class Event:
    happened = False

    def record(self, stream):
        stream.queue.append(lambda: setattr(self, "happened", True))
        return self

    def query(self):
        return self.happened


class Stream:
    def __init__(self):
        self.queue = deque()

    def wait_event(self, event):
        self.queue.append(event)

    def wait_stream(self, other):
        self.wait_event(Event().record(other))

    def can_run(self):
        return self.queue and getattr(self.queue[0], "happened", True)


class LazyDevice(Streams):
    """It is also a channel's kernels, and its transport: one whose peers all send what it sends."""

    nonce = 0

    def __init__(self):
        super().__init__(CPU)
        self.streams, self.links, self.queued, self.ran = [], {}, [], []
        self._current = self.new()

    def new(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def event(self):
        return Event()

    def current(self):
        return self._current

    def use(self, stream):
        self._current = stream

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
        return backends.backend(CPU).bind(tensors, CPU)

    def load_table(self, *table):
        kernel = backends.backend(CPU).load_table(*table)
        return lambda *arguments: self.launch("kernel", lambda: kernel(*arguments))

    def post(self, transfer, sent, received, scratch, first):
        def echo():
            if transfer.kind == "reduce_scatter":
                rows = sent.view(transfer.dtype).view(len(transfer.team.ranks), -1)
                received.view(transfer.dtype).copy_(rows.sum(dim=0))
            else:
                received.view(-1, len(sent)).copy_(sent.clone())

        if transfer.team.name not in self.links:  # As in NCCL, each group has a stream.
            self.links[transfer.team.name] = self.new()
        link = self.links[transfer.team.name]
        link.wait_stream(self._current)
        self.launch("transfer", echo, link)
        done = Event().record(link)
        return [SimpleNamespace(wait=lambda: self._current.wait_event(done))]

    def close(self, aborted):
        """There is nothing to free."""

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
